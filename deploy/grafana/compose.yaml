# Grafana with Prometheus, Tempo and an OTLP collector, in Grafana's own image. docs/telemetry.md has the steps.
# ../compose.yaml includes this file. It also runs alone, for runs on this machine.
services:
  grafana:
    image: grafana/otel-lgtm:0.39.0
    restart: unless-stopped
    # The image asks for no login, so it listens on this machine only.
    ports:
      - 127.0.0.1:${GRAFANA_PORT:-3000}:3000
      - 127.0.0.1:4317:4317
      - 127.0.0.1:4318:4318
    environment:
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /evaltune/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./dashboards:/evaltune/dashboards:ro
      - ./provider.yaml:/otel-lgtm/grafana/conf/provisioning/dashboards/evaltune.yaml:ro
      - ./grafana-alerts.yaml:/otel-lgtm/grafana/conf/provisioning/alerting/evaltune.yaml:ro
      - telemetry:/data

volumes:
  telemetry:
