apiVersion: 1
providers:
  - name: Draftgate
    type: file
    options:
      path: /etc/draftgate/grafana/dashboards
