"""Two Ray nodes, each with a network of its own. The second can't see the run directory."""

import os
import sys
from tempfile import TemporaryDirectory

import pytest

from tests.conftest import SMALL
from tests.processes import require_isolation, start_program

SETTINGS = [argument for argument in SMALL if not argument.startswith("engine=")]
SETTINGS += ["strategy=scaffold", "compression=twoway", "clients.per_round=4", "rounds=6"]

# `ray start`, without asking cloud metadata addresses, or the route to 8.8.8.8, where it runs.
RAY = """
from transport.ray_local import keep_ray_local
keep_ray_local()
import sys
from ray._private import services
from ray.scripts.scripts import main
services.node_ip_address_from_perspective = lambda _: sys.argv[-1].partition("=")[2]
main()
"""
CLUSTER = """
set -e
python=$1 ray=$2; shift 2
export RAY_ADDRESS=192.0.2.1:6379
start="start --num-cpus=1 --object-store-memory=100000000 --disable-usage-stats"
mkdir disk
unshare --net --mount sh -c 'mount -t tmpfs none disk && touch parted && exec sleep 600' &
other=$!
until [ -e parted ]; do sleep 0.05; done
there="nsenter --target $other --net --mount --wd=$PWD"
ip link add head type veth peer name other netns $other
ip address add 192.0.2.1/24 dev head && ip link set head up
$there sh -c 'ip address add 192.0.2.2/24 dev other && ip link set other up && ip link set lo up'
"$python" -c "$ray" $start --head --include-dashboard=false --node-ip-address=192.0.2.1
$there "$python" -c "$ray" $start --address=$RAY_ADDRESS --node-ip-address=192.0.2.2
fedcams run "$@" output=disk/run
echo "The other disk holds: [$(ls -A /proc/$other/root$PWD/disk)]"
"""


def test_a_client_s_state_follows_it_between_nodes_that_share_no_disk(simulate, read_run, tmp_path):
    require_isolation()
    if os.geteuid():
        pytest.skip("it needs root, to join two networks")
    arguments = ["sh", "-c", CLUSTER, "-", sys.executable, RAY, *SETTINGS]
    # `ray start` leaves its address there for any later Ray to join. Sockets need a short path.
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as custom,
        start_program(arguments, tmp_path, RAY_TMPDIR=custom) as run,
    ):
        assert run.wait() == 0, run.output
    assert "Nodes: 2 on cpu" in run.output  # Each Ray node has room for one.
    assert "The other disk holds: []" in run.output and "lost its stored state" not in run.output
    assert read_run(tmp_path / "disk/run").has_same_model(simulate(*SETTINGS))
