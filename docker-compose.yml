# On a GPU host:  docker compose up
# On a CPU:       docker compose --profile cpu up skewbox-cpu
# With workers:   SKEWBOX_SCHEDULER=tcp://scheduler:8786 docker compose --profile cluster up --scale worker=2
# With graphs:    docker compose --profile monitoring up
# docs/deployment.md lists the variables.

x-container: &container
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Over SKEWBOX_SHUTDOWN_SECONDS and the 10 s that the server may then take to tidy up.
  stop_grace_period: 1m
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

x-search: &search
  SKEWBOX_MODEL: ${SKEWBOX_MODEL:-}
  SKEWBOX_BACKEND: ${SKEWBOX_BACKEND:-}
  SKEWBOX_PRECISION: ${SKEWBOX_PRECISION:-}
  SKEWBOX_INPUT_ROOTS: ${SKEWBOX_INPUT_ROOTS:-}
  # Only if they are set, since boto3 takes an empty one for a value.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_DEFAULT_REGION:
  AWS_ENDPOINT_URL:
  AWS_REQUEST_PAYER:
  AWS_NO_SIGN_REQUEST:
  AWS_EC2_METADATA_DISABLED:

x-gpu: &gpu
  build: {context: ., dockerfile: docker/gpu.Dockerfile}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

x-cpu: &cpu
  build: {context: ., dockerfile: docker/cpu.Dockerfile}

x-server: &server
  <<: *container
  ports:
    - "${SKEWBOX_PUBLISHED_ON:-127.0.0.1}:${SKEWBOX_PORT:-8000}:8000"
  environment:
    <<: *search
    # Beyond loopback, the server refuses to start without a key.
    SKEWBOX_PUBLISHED_ON: ${SKEWBOX_PUBLISHED_ON:-127.0.0.1}
    SKEWBOX_API_KEY: ${SKEWBOX_API_KEY:-}
    SKEWBOX_LOG_FORMAT: ${SKEWBOX_LOG_FORMAT:-}
    SKEWBOX_LOG_LEVEL: ${SKEWBOX_LOG_LEVEL:-}
    SKEWBOX_SHUTDOWN_SECONDS: ${SKEWBOX_SHUTDOWN_SECONDS:-}
    SKEWBOX_MAX_UPLOAD_BYTES: ${SKEWBOX_MAX_UPLOAD_BYTES:-}
    SKEWBOX_MAX_TEMPORARY_BYTES: ${SKEWBOX_MAX_TEMPORARY_BYTES:-}
    SKEWBOX_MAX_PIXELS: ${SKEWBOX_MAX_PIXELS:-}
    SKEWBOX_MAX_BANDS: ${SKEWBOX_MAX_BANDS:-}
    SKEWBOX_MAX_BLOCK_BYTES: ${SKEWBOX_MAX_BLOCK_BYTES:-}
    SKEWBOX_MAX_REQUESTS: ${SKEWBOX_MAX_REQUESTS:-}
    SKEWBOX_MAX_SCENES: ${SKEWBOX_MAX_SCENES:-}
    SKEWBOX_MAX_REQUEST_SECONDS: ${SKEWBOX_MAX_REQUEST_SECONDS:-}
    SKEWBOX_MAX_STALL_SECONDS: ${SKEWBOX_MAX_STALL_SECONDS:-}
    SKEWBOX_MAX_JOB_INPUTS: ${SKEWBOX_MAX_JOB_INPUTS:-}
    SKEWBOX_MAX_JOB_PIXELS: ${SKEWBOX_MAX_JOB_PIXELS:-}
    SKEWBOX_MAX_STORED_BYTES: ${SKEWBOX_MAX_STORED_BYTES:-}
    SKEWBOX_JOB_RETENTION_DAYS: ${SKEWBOX_JOB_RETENTION_DAYS:-}
    SKEWBOX_JOB_RETRY_SECONDS: ${SKEWBOX_JOB_RETRY_SECONDS:-}
    SKEWBOX_SCHEDULER: ${SKEWBOX_SCHEDULER:-}
    SKEWBOX_TLS_CA_FILE: ${SKEWBOX_TLS_CA_FILE:-}
    SKEWBOX_TLS_CERT: ${SKEWBOX_TLS_CERT:-}
    SKEWBOX_TLS_KEY: ${SKEWBOX_TLS_KEY:-}
  volumes:
    - data:/data
    - &imagery ${SKEWBOX_IMAGERY:-./imagery}:/imagery:ro
  networks:
    # Prometheus finds either server by this name.
    default: {aliases: [server]}
    cluster:

x-worker: &worker
  <<: *container
  command: [worker, "tcp://scheduler:8786"]
  environment:
    <<: *search
    # It listens only on the private network.
    SKEWBOX_ALLOW_PLAIN_TCP: "true"
  volumes:
    - worker-data:/data
    - *imagery
  # The default one is its way out to S3.
  networks: [default, cluster]
  healthcheck: {disable: true}
  depends_on: [scheduler]

services:
  skewbox:
    <<: [*server, *gpu]

  skewbox-cpu:
    <<: [*server, *cpu]
    profiles: [cpu]

  scheduler:
    <<: [*container, *cpu]
    profiles: [cluster, cpu-cluster]
    entrypoint: [dask, scheduler]
    command: [--port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    networks: [cluster]
    healthcheck: {disable: true}

  worker:
    <<: [*worker, *gpu]
    profiles: [cluster]
    # Each replica sees every GPU, and takes the one that the fewest others have.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  worker-cpu:
    <<: [*worker, *cpu]
    profiles: [cpu-cluster]

  prometheus:
    <<: *container
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    # It reads a key only from a file.
    entrypoint: [/bin/sh, -c]
    command:
      - >-
        printf %s "$$KEY" > /tmp/skewbox-key && exec prometheus
        --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      KEY: ${SKEWBOX_API_KEY:-none}
    ports: ["127.0.0.1:${SKEWBOX_PROMETHEUS_PORT:-9090}:9090"]
    tmpfs: ["/tmp:mode=1777"]
    volumes:
      - ./docker/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus

  grafana:
    <<: *container
    profiles: [monitoring]
    image: grafana/grafana:12.3.1
    environment:
      # It has no accounts. Whoever reaches it may look, and nobody may change it.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/skewbox.json
      # Each of these would call a third party.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PLUGIN_ADMIN_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
    ports: ["127.0.0.1:${SKEWBOX_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./docker/monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    depends_on: [prometheus]

networks:
  cluster:
    internal: true

volumes:
  data:
  worker-data:
  metrics:
