# Eight gateways behind the router, one on each AMD GPU, in place of data_parallel_size: 8.
# In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/router.yml:deploy/compose/router-8.yml
services:
  gateway-3:
    extends: {file: docker-compose.yml, service: gateway-2}
    profiles: !reset []
    environment: {CUDA_VISIBLE_DEVICES: "2"}
  gateway-4:
    extends: gateway-3
    environment: {CUDA_VISIBLE_DEVICES: "3"}
  gateway-5:
    extends: gateway-3
    environment: {CUDA_VISIBLE_DEVICES: "4"}
  gateway-6:
    extends: gateway-3
    environment: {CUDA_VISIBLE_DEVICES: "5"}
  gateway-7:
    extends: gateway-3
    environment: {CUDA_VISIBLE_DEVICES: "6"}
  gateway-8:
    extends: gateway-3
    environment: {CUDA_VISIBLE_DEVICES: "7"}

  router:
    command:
      - --worker-urls
      - http://gateway:8000
      - http://gateway-2:8000
      - http://gateway-3:8000
      - http://gateway-4:8000
      - http://gateway-5:8000
      - http://gateway-6:8000
      - http://gateway-7:8000
      - http://gateway-8:8000

  prometheus:
    volumes:
      - ./deploy/prometheus/targets-router-8.yml:/etc/prometheus/targets.yml:ro
