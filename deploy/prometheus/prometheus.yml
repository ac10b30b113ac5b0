global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: draftgate  # The alerts look for this name.
    # The gateways' DRAFTGATE_METRICS_KEY_FILE. It opens the series of each key, and --close-metrics.
    authorization:
      credentials_file: metrics-key/key
    file_sd_configs:
      - files: [targets.yml]
