# No GPU. In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/cpu.yml
services:
  gateway:
    build: &build
      args:
        BASE_IMAGE: ${BASE_IMAGE:-docker.io/vllm/vllm-openai-cpu:v0.34.0-x86_64}
    environment: &environment
      DRAFTGATE_CONFIG: ${DRAFTGATE_CONFIG:-deploy/cpu-draft-model.yaml}
    devices: !reset []
    group_add: !reset []
    cap_add: !override [SYS_NICE]
  gateway-2:
    build: *build
    environment: *environment
    devices: !reset []
    group_add: !reset []
    cap_add: !override [SYS_NICE]
