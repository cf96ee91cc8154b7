apiVersion: 1
providers:
  - name: memwatch
    folder: memwatch
    type: file
    options:
      path: /etc/grafana/memwatch-dashboards
