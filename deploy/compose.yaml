# A Ray head, workers and PostgreSQL on one machine. docs/cluster.md has the steps.
# Settings and keys come from your shell or from deploy/.env.
name: evaltune

include:
  - grafana/compose.yaml

x-environment: &environment
  RAY_AUTH_MODE: token
  RAY_JOB_STOP_WAIT_TIME_S: "150"
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a random string, such as the output of `openssl rand -hex 32`}
  # A name with no value is passed on only when it is set.
  ANTHROPIC_API_KEY:
  ANTHROPIC_BASE_URL:
  OPENAI_API_KEY:
  OPENAI_BASE_URL:
  AZURE_OPENAI_API_KEY:
  OPENROUTER_API_KEY:
  GEMINI_API_KEY:
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_ENDPOINT_URL:
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT-http://grafana:4318}
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_EXPORTER_OTLP_PROTOCOL:
  OTEL_EXPORTER_OTLP_TIMEOUT:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT:
  OTEL_EXPORTER_OTLP_METRICS_ENDPOINT:
  OTEL_EXPORTER_OTLP_LOGS_ENDPOINT:
  OTEL_METRIC_EXPORT_INTERVAL:
  OTEL_RESOURCE_ATTRIBUTES:
  OTEL_SDK_DISABLED:
  OTEL_SERVICE_NAME:

x-node: &node
  image: evaltune
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  # A stop waits for calls in flight. If one can take more than 120 s, raise this and RAY_JOB_STOP_WAIT_TIME_S.
  entrypoint: [evaltune-drain]
  stop_grace_period: 160s
  restart: unless-stopped
  shm_size: 512mb
  env_file:
    - path: .env
      required: false

services:
  head:
    <<: *node
    # With no CPUs of its own, the head runs the driver and no worker.
    command: >-
      ray start --head --block --num-cpus=0 --object-store-memory=400000000 --dashboard-host=0.0.0.0
    environment:
      <<: *environment
      EVALTUNE_STORAGE: postgresql+psycopg://evaltune:${POSTGRES_PASSWORD:?set it to random letters and digits}@postgres/evaltune
    ports:
      - 127.0.0.1:8265:8265
    volumes:
      - ${EVALTUNE_PROJECT:?set it to the absolute path of the folder with agent.yaml}:/project:ro
      - results:/results
    depends_on:
      postgres:
        condition: service_healthy
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      timeout: 15s
      retries: 12

  # No depends_on: Compose would stop the workers before the driver. One that starts too early is restarted.
  worker:
    <<: *node
    command: >-
      ray start --address=head:6379 --block --num-cpus=${WORKER_CPUS:-2} --object-store-memory=400000000
    environment: *environment
    deploy:
      replicas: 2

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: evaltune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to random letters and digits}
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - studies:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=evaltune]
      interval: 5s
      retries: 12

volumes:
  results:
  studies:
