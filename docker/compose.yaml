# A trial federation on this machine, on the embedded digits:
#   ARGS='strategy=fedcm rounds=20' docker compose -f docker/compose.yaml up --build
name: fedcams-trial

x-node: &node
  extends: {file: common.yaml, service: hardened}
  build: {context: .., dockerfile: docker/Dockerfile, target: node-cpu, args: [LOCK, TORCH_INDEX]}
  command: threads=1
  restart: on-failure
  depends_on:
    kits: {condition: service_completed_successfully}

services:
  # Runs once, as root, to hand each new volume to the user that the other containers run as.
  kits:
    build: {context: .., dockerfile: docker/Dockerfile, target: server, args: [LOCK, TORCH_INDEX]}
    user: "0"
    network_mode: none
    entrypoint: [sh, -ec]
    command:
      - |
        test -e /kits/server/kit.json && exit
        fedcams init /tmp/kits --server server:9092 --sites a,b,c
        chown -R 1000:1000 /tmp/kits
        for kit in a b c server; do cp -a /tmp/kits/$$kit/. /kits/$$kit; done
    volumes: ["kit-server:/kits/server", "kit-a:/kits/a", "kit-b:/kits/b", "kit-c:/kits/c"]

  server:
    extends: {file: common.yaml, service: hardened}
    build: {context: .., dockerfile: docker/Dockerfile, target: server, args: [LOCK, TORCH_INDEX]}
    entrypoint: [env, -S, "fedcams server /kit --state /state --listen 0.0.0.0:9092 ${ARGS:-rounds=20}"]
    restart: on-failure:5
    depends_on:
      kits: {condition: service_completed_successfully}
    volumes: ["kit-server:/kit:ro", "server:/state"]

  a:
    <<: *node
    volumes: ["kit-a:/kit:ro", "a:/state"]
  b:
    <<: *node
    volumes: ["kit-b:/kit:ro", "b:/state"]
  c:
    <<: *node
    volumes: ["kit-c:/kit:ro", "c:/state"]

volumes: {kit-server: {}, kit-a: {}, kit-b: {}, kit-c: {}, server: {}, a: {}, b: {}, c: {}}
