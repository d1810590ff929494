global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# Name each process, not a load balancer. The file `metrics-token` holds METRICS_TOKEN.
scrape_configs:
  - job_name: agent-reach-registry
    authorization: {credentials_file: metrics-token}
    static_configs:
      - targets: ["registry-a:8700", "registry-b:8700"]
  - job_name: agent-reach-router
    authorization: {credentials_file: metrics-token}
    static_configs:
      - targets: ["router-a:8701", "router-b:8701"]
