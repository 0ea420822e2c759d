# One server, with Prometheus and Grafana. docs/guides/deploy.md has the first steps.
name: telegpu

services:
  telegpud:
    # There is no published image, so it is built here.
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
    image: telegpu
    pull_policy: build
    environment:
      # Without its card, the server must fail, and not take the CPU.
      TELEGPU_BACKEND: cuda
      TELEGPU_USERS: /secrets/users.toml
      TELEGPU_TLS_CERT: /secrets/server.pem
      TELEGPU_TLS_KEY: /secrets/server-key.pem
      TELEGPU_STATE: /state
      # Keep their sum 15 s below stop_grace_period.
      TELEGPU_DRAIN_TIME: 25s
      TELEGPU_SAVE_TIME: 600s
      # The metrics name users and need no token, so their port must stay unpublished.
      TELEGPU_USER_METRICS: "true"
    ports: ["7171:7171"]
    volumes:
      - secrets:/secrets
      - state:/state
      - ${MODELS:-./models}:/models:ro
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    stop_grace_period: 640s
    restart: unless-stopped
    init: true
    read_only: true
    tmpfs: [/tmp]
    shm_size: 1gb
    ulimits: {memlock: -1}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  secrets:
  state:
  prometheus:
  grafana:
