# See docs/how-to/deploy.md. Secrets and further INTERLOCK_* settings go in .env, beside this file.
x-interlock: &interlock
  build: .
  init: true
  env_file: .env
  environment:
    DATABASE_URL: postgresql://interlock:${POSTGRES_PASSWORD:?Set it in .env}@postgres:5432/interlock
    REDIS_URL: redis://:${REDIS_PASSWORD:?Set it in .env}@redis:6379/0
    INTERLOCK_SECRET_KEY: ${INTERLOCK_SECRET_KEY:?Set it in .env}
    # Named, so that a folder without one is an error, and not a reason to serve the examples.
    INTERLOCK_CONFIG: ${INTERLOCK_CONFIG:-langgraph.json}
    # Only this machine can reach the port, from an address that Docker chooses. With *, the
    # client is the last address in X-Forwarded-For: the one that the proxy itself added.
    FORWARDED_ALLOW_IPS: "${FORWARDED_ALLOW_IPS:-*}"
  volumes:
    - type: bind
      source: ${GRAPHS:?Set it in .env to the folder of your langgraph.json}
      target: /graphs
      read_only: true
      bind: {create_host_path: false}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    command: [postgres, -c, max_connections=300]
    # Parallel queries and vacuums need more than Docker's 64 MB.
    shm_size: 256mb
    environment:
      POSTGRES_USER: interlock
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432"]
      interval: 2s
      retries: 30

  # It holds nothing that cannot be lost, so it needs no volume.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?Set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?Set it in .env}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 2s
      retries: 30

  migrate:
    <<: *interlock
    command: [interlock, migrate]
    depends_on:
      postgres: {condition: service_healthy}

  web:
    <<: *interlock
    restart: unless-stopped
    command: [interlock, web, --host, 0.0.0.0, --port, "8000"]
    # INTERLOCK_DRAIN_SECONDS for open waits, and 3 seconds more.
    stop_grace_period: 40s
    ports:
      - 127.0.0.1:8000:8000
    depends_on: &ready
      migrate: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/ok', timeout=5)"]
      start_period: 30s

  worker:
    <<: *interlock
    restart: unless-stopped
    command: [interlock, worker]
    # INTERLOCK_DRAIN_SECONDS, and then time for effects in flight.
    stop_grace_period: 40s
    depends_on: *ready
    healthcheck:
      test: [CMD, interlock, health]
      start_period: 30s

volumes:
  postgres:
