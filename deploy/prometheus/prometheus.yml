global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: draftgate  # The alerts look for this name.
    file_sd_configs:
      - files: [targets.yml]
