global:
  scrape_interval: 5s

scrape_configs:
  - job_name: skewbox
    # A server with no key ignores it.
    authorization:
      credentials_file: /tmp/skewbox-key
    static_configs:
      - targets: ["server:8000"]
