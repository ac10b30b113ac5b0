# The gateway on an AMD GPU, with Prometheus and Grafana. Settings go in .env: see .env.example.
name: draftgate

services:
  gateway: &gateway
    build:
      context: .
      dockerfile: Dockerfile.rocm
      args:
        BASE_IMAGE: ${BASE_IMAGE:-}
    pull_policy: build
    command: ["--disable-access-log-for-endpoints=/health,/ready,/metrics"]
    env_file:
      - path: .env
        required: false
    environment:
      DRAFTGATE_CONFIG: ${DRAFTGATE_CONFIG:-deploy/rocm${DRAFTGATE_PRESET:+-preset}.yaml}
      DRAFTGATE_PRESET: ${DRAFTGATE_PRESET:-}
      # With no value here, it is passed on only if it is set. An empty key refuses the start.
      DRAFTGATE_API_KEY:
      DRAFTGATE_NO_AUTH: ${DRAFTGATE_NO_AUTH:-}
      DRAFTGATE_ADMIN_KEY: ${DRAFTGATE_ADMIN_KEY:-}
      # The first gateway to start writes a random key there, with which Prometheus scrapes.
      DRAFTGATE_METRICS_KEY_FILE: /etc/draftgate/metrics-key/key
      HF_TOKEN: ${HF_TOKEN:-}
      # Inside the container. GATEWAY_BIND and GATEWAY_PORT choose where it is published.
      DRAFTGATE_HOST: 0.0.0.0
      DRAFTGATE_PORT: "8000"
      DRAFTGATE_PUBLISHED_ON: ${GATEWAY_BIND:-127.0.0.1}
      GRAFANA_PASSWORD: ""
    ports:
      - ${GATEWAY_BIND:-127.0.0.1}:${GATEWAY_PORT:-8000}:8000
    # So that a relative path, as in `record: traffic`, is in a volume and outlives the container.
    working_dir: /data
    volumes:
      - models:/models
      - compile-cache:/cache
      - data:/data
      - metrics-key:/etc/draftgate/metrics-key
      - ./deploy:/data/deploy:ro
      - ./deploy:/etc/draftgate/deploy:ro
    devices: [/dev/kfd, /dev/dri]
    # The GPU belongs to the host's render group, whose number differs from system to system.
    # These are the usual ones on Ubuntu and Debian. Compose refuses an item twice, so RENDER_GID
    # gets a leading 0, which Docker reads past. The quotes keep Compose from comparing numbers.
    group_add: [video, "${RENDER_GID:+0}${RENDER_GID:-render}",
                "104", "105", "106", "107", "108", "109", "110", "992", "993"]
    # As vLLM's documentation has them for ROCm.
    ipc: host
    cap_add: [SYS_PTRACE]
    security_opt: ["seccomp=unconfined"]
    init: true
    restart: unless-stopped
    # The drain's 60 s, and time for the engine to free the GPU.
    stop_grace_period: ${STOP_GRACE:-90s}
    logging: &logging
      driver: local

  # Off until deploy/compose/router.yml turns it on.
  gateway-2:
    <<: *gateway
    profiles: [router]
    ports: []

  prometheus:
    image: docker.io/prom/prometheus:v3.13.1
    ports:
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - ./deploy/prometheus/targets.yml:/etc/prometheus/targets.yml:ro
      - metrics-key:/etc/prometheus/metrics-key:ro
      - prometheus:/prometheus
    group_add: ["0"]  # The gateway's group, which may read the metrics key.
    restart: unless-stopped
    logging: *logging

  grafana:
    image: docker.io/grafana/grafana:13.2.3
    entrypoint: [sh, /etc/draftgate/grafana/start.sh, /run.sh]
    environment:
      GRAFANA_BIND: ${GRAFANA_BIND:-127.0.0.1}
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-}
      GF_PATHS_PROVISIONING: /etc/draftgate/grafana/provisioning
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/draftgate/grafana/dashboards/draftgate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports:
      - ${GRAFANA_BIND:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana:/etc/draftgate/grafana:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped
    logging: *logging

volumes:
  models:
  compile-cache:
  data:  # Recordings, and what `tune`, `train` and `--learn` write.
  metrics-key:
  prometheus:
  grafana:
