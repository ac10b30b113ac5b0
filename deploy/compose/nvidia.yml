# NVIDIA GPUs, through the NVIDIA Container Toolkit.
# In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/nvidia.yml
services:
  gateway:
    build: &build
      args:
        VLLM_IMAGE: vllm-openai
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
