apiVersion: 1
providers:
  - name: skewbox
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
