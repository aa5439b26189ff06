"""A real server and real nodes on this machine, for benchmarks and tests."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from safetensors.torch import load_file

from benchmarks.deployment.breakpoints import install_breakpoints
from fedcams.deploy.federation import create_kits
from fedcams.deploy.kits import Address
from tests.processes import Process, fork_command, reserve_port, start_program, wait_until

_ONE_THREAD = ("threads=1", "device=cpu")


def read_metrics(run_directory: Path) -> list[dict]:
    """Return the complete rows, also while a server is writing one."""
    path = run_directory / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def has_same_model(first_run: Path, second_run: Path) -> bool:
    first, second = (load_file(run / "model.safetensors") for run in (first_run, second_run))
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


class LocalDeployment(ExitStack):
    """Kits, logs and runs in `directory`. On exit, it kills the processes that it started."""

    def __init__(self, directory: Path, sites: Sequence[str]) -> None:
        super().__init__()
        self.directory, self.sites, self.port = directory, list(sites), reserve_port()
        self.kits = directory / "kits"
        create_kits(self.kits, Address("127.0.0.1", self.port), self.sites)

    def start_command(self, *arguments: object, **variables: object) -> Process:
        return self.enter_context(fork_command(arguments, self.directory, **variables))

    def start_server(self, run_name: str, *arguments: object) -> Process:
        output = f"output={self.directory / run_name}"
        return self.start_command("server", self.kits / "server", *_ONE_THREAD, output, *arguments)

    def start_node(self, site: str, *arguments: object, **variables: object) -> Process:
        return self.start_command("node", self.kits / site, *_ONE_THREAD, *arguments, **variables)

    def start_node_with_breakpoints(self, site: str, *arguments: object) -> Process:
        return self.start_node(site, *arguments, initialize=install_breakpoints)

    def run_simulation(self, run_name: str, *overrides: object) -> Path:
        """Simulate the same federation, and return its run directory."""
        output, site_count = self.directory / run_name, len(self.sites)
        cohort = (f"clients.total={site_count}", f"clients.per_round={site_count}")
        arguments = ("engine=inprocess", *_ONE_THREAD, *cohort, f"output={output}", *overrides)
        self.start_command("run", *arguments).assert_exit_success(3600)
        return output

    def simulate_run(self, deployed_name: str, *overrides: object) -> Path:
        """Simulate the rounds of the run `deployed_name`, with masks if it had them."""
        last_row = self.read_metrics(deployed_name)[-1]
        masking = f"privacy.secure_aggregation={last_row['secure_aggregation']}"
        rounds = f"rounds={last_row['round']}"
        return self.run_simulation(f"{deployed_name}-simulated", *overrides, masking, rounds)

    def read_metrics(self, run_name: str) -> list[dict]:
        return read_metrics(self.directory / run_name)

    def wait_for_round(self, run_name: str, round: int) -> None:
        wait_until(lambda: len(self.read_metrics(run_name)) >= round, self.read_logs)

    def read_logs(self) -> str:
        paths = sorted(self.directory.glob("*.log"), key=os.path.getmtime)[-8:]
        return "\n".join(f"--- {path.name}\n{path.read_text()[-2000:]}" for path in paths)

    def start_program(self, *arguments: object, **variables: object) -> Process:
        process = start_program(arguments, self.directory, isolated=False, **variables)
        return self.enter_context(process)

    def start_stock_node(self, site: str) -> None:
        kit = self.kits / site
        self.start_program(
            "flower-supernode",
            *("--superlink", f"127.0.0.1:{self.port}", "--port", reserve_port()),
            *("--root-certificates", kit / "ca.crt"),
            *("--auth-supernode-private-key", kit / "site.key"),
            *("--node-config", f'site="{site}" kit="{kit}" overrides="threads=1 device=cpu"'),
        )

    def start_stock_superlink(self) -> None:
        """Start it with TLS, and register every site's key. `run_flwr` knows it as `stock`."""
        kit, control_port = self.kits / "server", reserve_port()
        self.start_program(
            "flower-superlink",
            *("--fleet-api-address", f"127.0.0.1:{self.port}", "--port", control_port),
            *("--ssl-ca-certfile", kit / "ca.crt", "--ssl-certfile", kit / "server.crt"),
            *("--ssl-keyfile", kit / "server.key", "--enable-supernode-auth"),
        )
        (self.directory / "flwr").mkdir()
        (self.directory / "flwr" / "config.toml").write_text(
            f'[superlink.stock]\naddress = "127.0.0.1:{control_port}"\n'
            f'root-certificates = "{kit / "ca.crt"}"\n'
        )
        wait_until(lambda: _is_listening(control_port), self.read_logs)
        for site in self.sites:
            self.run_flwr("supernode", "register", self.kits / site / "site.key.pub", "stock")

    def run_flwr(self, *arguments: object, timeout: float = 600) -> None:
        process = self.start_program("flwr", *arguments, FLWR_HOME=self.directory / "flwr")
        process.assert_exit_success(timeout)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
