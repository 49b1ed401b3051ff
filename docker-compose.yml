# On a GPU host:  docker compose up
# On a CPU:       docker compose --profile cpu up skewbox-cpu
# With workers:   SKEWBOX_SCHEDULER=tcp://scheduler:8786 docker compose --profile cluster up --scale worker=2
# docs/deployment.md lists the variables.

x-container: &container
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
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
  networks: [default, cluster]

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

networks:
  cluster:
    internal: true

volumes:
  data:
  worker-data:
