# No GPU. In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/cpu.yml
services:
  gateway:
    build: &build
      args:
        VLLM_IMAGE: vllm-openai-cpu
        TAG_SUFFIX: -x86_64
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
