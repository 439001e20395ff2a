global:
  scrape_interval: 5s

scrape_configs:
  - job_name: weir
    static_configs:
      # Triton's metrics port, once for each replica.
      - targets: ["triton:8002"]
