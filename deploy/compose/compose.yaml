name: agent-reach

x-tokens: &tokens
  SERVICE_TOKEN: ${SERVICE_TOKEN:?set it in .env}
  OPERATOR_TOKEN: ${OPERATOR_TOKEN:?set it in .env}
  METRICS_TOKEN: ${METRICS_TOKEN:?set it in .env}

x-service: &service
  build: {context: ../.., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-registry: &registry
  <<: *service
  command: [serve, --config, /etc/agent-reach/server.yaml, --only, registry]
  environment: *tokens
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8700/readyz')"]
    interval: 10s
    timeout: 5s

x-router: &router
  <<: *service
  command: [serve, --config, /etc/agent-reach/server.yaml, --only, router]
  environment:
    <<: *tokens
    PGPASSWORD: ${DB_PASSWORD:?set it in .env}
  depends_on:
    postgres: {condition: service_healthy}
  stop_grace_period: 90s  # more than router.stop_timeout_sec and the longest request to a target
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8701/readyz')"]
    interval: 10s
    timeout: 5s

# The settings are mounted as a folder: a single file would stay the old one when an editor saves.
services:
  registry-a:
    <<: *registry
    ports: ["127.0.0.1:8700:8700"]
    volumes: ["./settings:/etc/agent-reach:ro", "registry-a:/var/lib/agent-reach"]
  registry-b:
    <<: *registry
    ports: ["127.0.0.1:8710:8700"]
    volumes: ["./settings:/etc/agent-reach:ro", "registry-b:/var/lib/agent-reach"]
  router-a:
    <<: *router
    ports: ["127.0.0.1:8701:8701"]
    volumes: ["./settings:/etc/agent-reach:ro", "router-a:/var/lib/agent-reach"]
  router-b:
    <<: *router
    ports: ["127.0.0.1:8711:8701"]
    volumes: ["./settings:/etc/agent-reach:ro", "router-b:/var/lib/agent-reach"]
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: reach
      POSTGRES_PASSWORD: ${DB_PASSWORD:?set it in .env}
    volumes: ["journal:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, because the server that runs while the database is first made has only a socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, reach]
      interval: 5s
      start_period: 60s

volumes:
  registry-a:
  registry-b:
  router-a:
  router-b:
  journal:
