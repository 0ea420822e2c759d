apiVersion: 1
providers:
  - name: telegpu
    type: file
    options:
      path: /etc/grafana/dashboards
