#!/bin/bash
# The deployment guide's commands, each in its own network namespace, with 50 ms of delay and 1% of
# loss in each direction between the sites and the server. Nothing leaves those namespaces.
# Needs root, and Debian's iproute2, iputils-ping, vde-switch, vde-wirefilter and dataset-fashion-mnist.
#   benchmarks/deployment/slow_link.sh DIRECTORY [KEY=VALUE ...]
set -eu
if [ -z "${INSIDE:-}" ]; then
    INSIDE=1 exec unshare --net --mount --pid --fork --kill-child --mount-proc "$0" "$@"
fi
mkdir -p "$1" /run/netns && cd "$1" && shift
mount -t tmpfs none /run/netns

for side in near far; do
    ip link add "$side" up type bridge
    ip tuntap add "tap-$side" mode tap
    ip link set "tap-$side" master "$side" up
done
vde_switch --daemon --hub --tap tap-near --sock "$PWD/switch" </dev/null >switch.log 2>&1
(sleep infinity | wirefilter -v "$PWD/switch:tap://tap-far" -d 50 -l 1) >link.log 2>&1 &

add_host() {
    ip netns add "$1"
    ip link add "to-$1" master "$2" up type veth peer name eth0 netns "$1"
    ip -n "$1" address add "$3/24" dev eth0
    ip -n "$1" link set eth0 up
    ip -n "$1" link set lo up
}
add_host server near 192.0.2.1
add_host a far 192.0.2.11
add_host b far 192.0.2.12
add_host c far 192.0.2.13

fedcams init kits --server 192.0.2.1 --sites a,b,c
nodes=()
for site in a b c; do
    ip netns exec "$site" fedcams node "kits/$site" threads=1 >"$site.log" 2>&1 &
    nodes+=($!)
done
ip netns exec server fedcams server kits/server output=run data=fashion_mnist model=cnn \
    compression=twoway local.epochs=1 local.batch_size=50 rounds=20 "$@"
for node in "${nodes[@]}"; do wait "$node"; done
ip netns exec a ping -q -c 300 -i 0.02 192.0.2.1
