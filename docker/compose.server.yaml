# The server's machine:
#   KIT=/abs/kits/server FILES=/abs/directory ARGS='rounds=20' docker compose -f docker/compose.server.yaml up -d --build
name: fedcams-server

services:
  server:
    extends: {file: common.yaml, service: hardened}
    build: {context: .., dockerfile: docker/Dockerfile, target: server, args: [LOCK, TORCH_INDEX]}
    user: ${OWNER:-1000:1000}
    entrypoint: [env, -S, "fedcams server /kit --state /state --listen 0.0.0.0:9092 --stay ${ARGS:-}"]
    restart: unless-stopped
    ports: ["${PORT:-9092}:9092"]
    volumes:
      - ${KIT:?the absolute path of the server's kit}:/kit:ro
      - ${FILES:?the absolute path of a directory with your test data and code, which may be empty}:/files:ro
      - state:/state

volumes: {state: {}}
