global:
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard know the servers by this job's name.
  - job_name: telegpu
    # A busy worker may take 5 s to report, and the scrape must outlast that.
    scrape_interval: 10s
    scrape_timeout: 10s
    static_configs:
      - targets: ["telegpud:7172"]
