#!/bin/bash
# Runs in each image's build, which fails unless the image can train over gRPC and write a report.
set -eu
HOME=$(mktemp -d)
export HOME USER=fedcams PYTHONDONTWRITEBYTECODE=1 TMPDIR=$HOME
trap 'rm -rf "$HOME"' EXIT
cd "$HOME"

python -c 'import torchvision'  # It fails beside a different build of PyTorch.
# A build may share the host's network, where port 9092 can be in use.
port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
fedcams init kits --server "127.0.0.1:$port" --sites a
# With several threads, a round takes minutes on a busy build machine.
timeout 600 fedcams node kits/a device=cpu threads=1 &
node_pid=$!
timeout 600 fedcams server kits/server device=cpu threads=1 compression=twoway local.epochs=1 rounds=2 output=run
wait "$node_pid"
fedcams report run
