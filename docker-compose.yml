# On a GPU host:  docker compose up
# On a CPU:       docker compose --profile cpu up skewbox-cpu
# docs/deployment.md lists the variables.

x-server: &server
  restart: unless-stopped
  init: true
  ports:
    - "${SKEWBOX_PUBLISHED_ON:-127.0.0.1}:${SKEWBOX_PORT:-8000}:8000"
  environment:
    # Beyond loopback, the server refuses to start without a key.
    SKEWBOX_PUBLISHED_ON: ${SKEWBOX_PUBLISHED_ON:-127.0.0.1}
    SKEWBOX_API_KEY: ${SKEWBOX_API_KEY:-}
    SKEWBOX_MODEL: ${SKEWBOX_MODEL:-}
    SKEWBOX_BACKEND: ${SKEWBOX_BACKEND:-}
    SKEWBOX_PRECISION: ${SKEWBOX_PRECISION:-}
    SKEWBOX_MAX_UPLOAD_BYTES: ${SKEWBOX_MAX_UPLOAD_BYTES:-}
    SKEWBOX_MAX_PIXELS: ${SKEWBOX_MAX_PIXELS:-}
    SKEWBOX_MAX_REQUESTS: ${SKEWBOX_MAX_REQUESTS:-}
    SKEWBOX_MAX_SCENES: ${SKEWBOX_MAX_SCENES:-}
  volumes:
    - data:/data
    - ${SKEWBOX_IMAGERY:-./imagery}:/imagery:ro
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 1m
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

services:
  skewbox:
    <<: *server
    build: {context: ., dockerfile: docker/gpu.Dockerfile}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  skewbox-cpu:
    <<: *server
    profiles: [cpu]
    build: {context: ., dockerfile: docker/cpu.Dockerfile}

volumes:
  data:
