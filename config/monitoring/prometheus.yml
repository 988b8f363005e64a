# Scrapes a fanfs cluster. Give each cluster a job whose name starts with `fanfs`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fanfs
    static_configs:
      # Every node's `admin` address, standbys included.
      - targets: ["10.0.0.1:9049", "10.0.0.8:9049"]
      # Nodes of a tier that is used as a cache.
      - targets: ["10.0.0.7:9049"]
        labels: {cache: "yes"}

  # NVIDIA's dcgm-exporter on the GPU nodes. Without it, one alert never fires and one panel is empty.
  - job_name: dcgm
    static_configs:
      - targets: ["10.0.0.7:9400"]
