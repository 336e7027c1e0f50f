apiVersion: 1
providers:
  - name: evaltune
    folder: evaltune
    type: file
    options:
      path: /evaltune/dashboards
