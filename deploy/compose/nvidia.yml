# NVIDIA GPUs, through the NVIDIA Container Toolkit.
# In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/nvidia.yml
services:
  gateway:
    build: &build
      args:
        BASE_IMAGE: ${BASE_IMAGE:-docker.io/vllm/vllm-openai:v0.34.0}
    deploy: &gpus
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    devices: !reset []
    group_add: !reset []
    cap_add: !reset []
    security_opt: !reset []
  gateway-2:
    build: *build
    deploy: *gpus
    devices: !reset []
    group_add: !reset []
    cap_add: !reset []
    security_opt: !reset []
