# The production layout on one machine, with a simulated executor, for rehearsing fail-over:
#   deploy/configure deploy/site nats-1 nats-2 nats-3
#   docker compose -f deploy/compose.yaml up --build --detach
#   docker compose -f deploy/compose.yaml run --rm cli status
name: keelrack

x-nats: &nats
  image: nats:2.10.27-alpine
  command: [nats-server, -c, /etc/keelrack-nats/server.conf]
  restart: unless-stopped
  stop_grace_period: 1m
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
    interval: 5s
    start_period: 1m

x-keelrack: &keelrack
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - &ca ./site/clients/ca.pem:/etc/keelrack/ca.pem:ro

x-service: &service
  <<: *keelrack
  restart: unless-stopped
  depends_on:
    nats-1: {condition: service_healthy}
    nats-2: {condition: service_healthy}
    nats-3: {condition: service_healthy}
  environment:
    KEELRACK_METRICS_HOST: 0.0.0.0
    KEELRACK_METRICS_PORT: "9090"
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9090/readyz')"]
    interval: 10s
    start_period: 1m

services:
  nats-1:
    <<: *nats
    volumes: ["./site/nats-1:/etc/keelrack-nats:ro", "nats-1:/var/lib/keelrack-nats"]
  nats-2:
    <<: *nats
    volumes: ["./site/nats-2:/etc/keelrack-nats:ro", "nats-2:/var/lib/keelrack-nats"]
  nats-3:
    <<: *nats
    volumes: ["./site/nats-3:/etc/keelrack-nats:ro", "nats-3:/var/lib/keelrack-nats"]

  scheduler:
    <<: *service
    command: [scheduler, --simulated]
    env_file: site/clients/scheduler.env
    deploy: {replicas: 2}

  executor:
    <<: *service
    command: [executor, --executor, simulated]
    env_file: site/clients/executor.env
    deploy: {replicas: 2}

  projector:
    <<: *service
    command: [projector, --dir, /var/lib/keelrack]
    env_file: site/clients/reader.env
    volumes: [*ca, "history:/var/lib/keelrack"]

  gateway:
    <<: *service
    command: [gateway, --host, 0.0.0.0, --port, "8472"]
    env_file: site/clients/gateway.env
    ports: ["127.0.0.1:8472:8472"]

  cli:
    <<: *keelrack
    profiles: [cli]
    env_file: site/clients/operator.env
    environment: {KEELRACK_DIR: /var/lib/keelrack}
    volumes: [*ca, "history:/var/lib/keelrack:ro"]

volumes:
  nats-1:
  nats-2:
  nats-3:
  history:
