# Two gateways behind vllm-router, and nginx on the published port. Name it after the hardware.
# In .env: COMPOSE_FILE=docker-compose.yml:deploy/compose/router.yml
services:
  gateway:
    environment:
      CUDA_VISIBLE_DEVICES: ${GATEWAY_GPUS:-0}  # ROCm reads this name too.
    ports: !reset []

  gateway-2:
    profiles: !reset []
    environment:
      CUDA_VISIBLE_DEVICES: ${GATEWAY_2_GPUS:-1}

  router:
    build:
      dockerfile_inline: |
        FROM docker.io/library/python:3.12.11-slim
        RUN pip install --no-cache-dir vllm-router==0.1.17
        USER 10001
    command: [--worker-urls, "http://gateway:8000", "http://gateway-2:8000"]
    entrypoint:
      - vllm-router
      - --host=0.0.0.0
      - --port=8000
      # The default policy sends prompts with a common prefix to one gateway. Speculation gains
      # most in small batches, so spread the load evenly.
      - --policy=round_robin
      - --worker-startup-timeout-secs=3600
      - --worker-startup-check-interval=1
      # A gateway that loads or drains is healthy, but not ready.
      - --health-check-endpoint=/ready
      - --health-check-interval-secs=1
      - --health-failure-threshold=1
      - --health-success-threshold=1
      # Until the next health check, a draining gateway still gets requests and answers 503.
      # The router retries them, for over 5 s in all.
      - --retry-max-retries=12
      - --retry-initial-backoff-ms=50
      - --retry-max-backoff-ms=1000
      # The breaker would exclude a gateway for a minute after its swap, while the other is down.
      - --disable-circuit-breaker
    init: true
    restart: unless-stopped
    stop_grace_period: ${STOP_GRACE:-90s}
    logging:
      driver: local

  # It keeps callers from the router's own routes, and carries their keys: see its nginx.conf.
  proxy:
    image: docker.io/library/nginx:1.30.0
    user: "10001"
    volumes:
      - ./deploy/router/nginx.conf:/etc/nginx/nginx.conf:ro
    ports:
      - ${GATEWAY_BIND:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000
    # nginx looks the router's address up only as it starts.
    depends_on:
      router: {condition: service_started, restart: true}
    restart: unless-stopped
    stop_grace_period: ${STOP_GRACE:-90s}
    logging:
      driver: local

  prometheus:
    volumes:
      - ./deploy/prometheus/targets-router.yml:/etc/prometheus/targets.yml:ro
