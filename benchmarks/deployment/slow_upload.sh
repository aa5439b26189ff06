#!/bin/bash
# One round in which site a uploads 800 kB at 64 kbit/s through a 256 kB queue, which delays its
# heartbeats by up to 32 s. It fails unless that reply is used. Needs root and iproute2.
#   benchmarks/deployment/slow_upload.sh DIRECTORY
set -eu
if [ -z "${INSIDE:-}" ]; then
    INSIDE=1 exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
mkdir -p "$1" /run/netns && cd "$1"
mount -t tmpfs none /run/netns

ip link set lo up
ip netns add a
ip link add to-a up type veth peer name eth0 netns a
ip address add 192.0.2.1/24 dev to-a
ip -n a address add 192.0.2.11/24 dev eth0
ip -n a link set eth0 up
tc -n a qdisc add dev eth0 root tbf rate 64kbit burst 4kb limit 256kb

fedcams init kits --server 192.0.2.1 --sites a,b
ip netns exec a fedcams node kits/a threads=1 >a.log 2>&1 &
fedcams node kits/b threads=1 >b.log 2>&1 &
# Site b alone is a quorum, so the server would not repeat a round that site a missed.
fedcams server kits/server output=run strategy=fedavg 'model.hidden=[2700]' rounds=1
cat run/metrics.jsonl
grep -q '"answered": \["a", "b"\]' run/metrics.jsonl
