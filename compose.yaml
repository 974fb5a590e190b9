# `docker compose up`. Routes and senders are in deploy/oncontour.toml; see docs/deployment.md.
name: oncontour

x-oncontour: &oncontour
  image: oncontour:cpu
  # An image that exists is not rebuilt without --build, so a backup runs the installed release.
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: *oncontour
  restart: unless-stopped
  stop_grace_period: 1m
  volumes:
    - data:/data
    - oncontour-secrets:/secrets/oncontour:ro
    - ./deploy/oncontour.toml:/etc/oncontour.toml:ro
    - ./deploy/tls:/etc/oncontour/tls:ro
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_healthy }

x-settings: &settings
  ONCONTOUR_CONFIG: /etc/oncontour.toml
  ONCONTOUR_DATA_DIR: /data
  ONCONTOUR_SECRETS_DIR: /secrets/oncontour

x-often: &often { interval: 5s, timeout: 5s, retries: 5, start_period: 60s }

services:
  secrets:
    <<: *oncontour
    # The only service that builds this tag: parallel builds of one tag can fail.
    build: { context: ., dockerfile: docker/Dockerfile, target: cpu }
    command: [secrets, /secrets, --postgres, "postgres:5432", --redis, "redis:6379"]
    network_mode: none
    volumes:
      - oncontour-secrets:/secrets/oncontour
      - postgres-secrets:/secrets/postgres
      - redis-secrets:/secrets/redis

  gateway:
    <<: *service
    command: [serve]
    environment:
      <<: *settings
      ONCONTOUR_HTTP__HOST: 0.0.0.0
      ONCONTOUR_DICOM__HOST: 0.0.0.0
      # Safe only while port 8000 is published on 127.0.0.1. Otherwise remove it, and set http.tls.
      ONCONTOUR_HTTP__ALLOW_PLAIN_HTTP: "true"
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:11112:11112"]
    networks: [default, inside]
    healthcheck:
      <<: *often
      interval: 30s
      timeout: 15s
      test: [CMD, python, -m, oncontour.healthcheck]

  worker:
    <<: *service
    command: [worker]
    environment:
      <<: *settings
      ONCONTOUR_WORKER__ALIVE_FILE: /tmp/alive
    networks: [inside]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "find /tmp/alive -mmin -1 | grep -q ."]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: oncontour
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    volumes:
      - postgres:/var/lib/postgresql/data
      - postgres-secrets:/secrets/postgres:ro
    networks: [inside]
    depends_on:
      secrets: { condition: service_completed_successfully }
    healthcheck:
      <<: *often
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, oncontour]

  redis:
    image: redis:7.2
    restart: unless-stopped
    user: "10001" # the owner of its secret, which has mode 0600
    # It holds only nudges, which are sent again if lost, so it keeps nothing on disk.
    command: [redis-server, /secrets/redis/auth.conf, --port, "6379", --save, ""]
    volumes:
      - redis-secrets:/secrets/redis:ro
    networks: [inside]
    depends_on:
      secrets: { condition: service_completed_successfully }
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q NOAUTH"]

networks:
  # A range that no site routes (RFC 5737), so that dicom.senders admits no other machine with it.
  default: { ipam: { config: [{ subnet: 192.0.2.0/28 }] } }
  inside: { internal: true }

volumes:
  data:
  postgres:
  oncontour-secrets:
  postgres-secrets:
  redis-secrets:
