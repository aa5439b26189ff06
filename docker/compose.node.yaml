# A site's machine. Without a GPU, append node-cpu.
#   KIT=/abs/kits/a FILES=/abs/directory ARGS='data.path=images' docker compose -f docker/compose.node.yaml up -d --build
name: fedcams-node

x-node: &node
  extends: {file: common.yaml, service: hardened}
  user: ${OWNER:-1000:1000}
  restart: unless-stopped
  volumes:
    - ${KIT:?the absolute path of this site's kit}:/kit:ro
    - ${FILES:?the absolute path of a directory with this site's data and code}:/files:ro
    - state:/state

services:
  node:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: node-cuda, args: [LOCK, TORCH_INDEX]}
    entrypoint: [env, -S, "fedcams node /kit --state /state --stay device=cuda ${ARGS:-}"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  node-cpu:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: node-cpu, args: [LOCK, TORCH_INDEX]}
    entrypoint: [env, -S, "fedcams node /kit --state /state --stay ${ARGS:-}"]
    profiles: [cpu]

volumes: {state: {}}
