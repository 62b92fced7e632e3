global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: corral
    authorization:
      credentials_file: /run/corral-key
    static_configs:
      - targets: ["corral:8000"]
