"""Builds the images, and trains with a server and two nodes in containers, restarting each.

It fails unless the model equals the simulation's. Usage: check_images.py ENGINE [BUILD_OPTION ...]
"""

import os
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
IMAGES = {
    "server": "fedcams-server",
    "node-cpu": "fedcams-node:cpu",
    "node-cuda": "fedcams-node:cuda",
}
TARGETS = {"server": "server", "a": "node-cpu", "b": "node-cuda"}
HARDENING = ("--read-only", "--tmpfs", "/tmp", "--cap-drop", "ALL", "--init")
HARDENING += ("--security-opt", "no-new-privileges")
HARDWARE = ("device=cpu", "threads=1")
TRAINING = ("strategy=scaffold", "compression=twoway", "local.epochs=1")
ROUNDS_BETWEEN_RESTARTS = 3
TIMEOUT_SECONDS = 600


class ContainerDeployment(ExitStack):
    """On exit, it removes the containers, volumes and network that it created."""

    def __init__(self, engine: str) -> None:
        super().__init__()
        self._engine, self._prefix = engine, f"fedcams-check-{uuid.uuid4().hex[:8]}"

    def call_engine(self, *arguments: str) -> str:
        command = [self._engine, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def get_name(self, role: str) -> str:
        return f"{self._prefix}-{role}"

    def create_resource(self, kind: str, role: str, *options: str) -> None:
        self.call_engine(kind, "create", *options, self.get_name(role))
        self.callback(self.call_engine, kind, "rm", self.get_name(role))

    def create_kits(self) -> None:
        mounts = []
        for role in TARGETS:
            self.create_resource("volume", f"{role}-kit")
            mounts += ["--volume", f"{self.get_name(role)}-kit:/kits/{role}"]
        script = (
            f"fedcams init /tmp/kits --server {self.get_name('server')} --sites a,b; "
            "chown -R 1000:1000 /tmp/kits; "
            "for kit in server a b; do cp -a /tmp/kits/$kit/. /kits/$kit; done"
        )
        self.run_temporary_container(script, "--user", "0", *mounts)

    def run_temporary_container(self, script: str, *options: str) -> str:
        options += ("--rm", "--network", "none", "--entrypoint", "sh")
        return self.call_engine("run", *options, IMAGES["server"], "-ec", script)

    def start_container(self, role: str, *arguments: str) -> None:
        name = self.get_name(role)
        self.call_engine(
            *("create", "--name", name, "--network", self.get_name("network"), *HARDENING),
            *("--volume", f"{name}-kit:/kit:ro", IMAGES[TARGETS[role]], *arguments),
        )
        self.callback(self.call_engine, "rm", "--force", "--volumes", name)
        self.call_engine("start", name)

    def stop_container(self, role: str, command: str = "stop") -> None:
        self.call_engine(command, self.get_name(role))
        self.call_engine("wait", self.get_name(role))

    def run_shell(self, role: str, script: str) -> str:
        return self.call_engine("exec", self.get_name(role), "sh", "-ec", script)

    def count_rounds(self) -> int:
        return int(self.run_shell("server", "cat /state/run/metrics.jsonl 2>/dev/null | wc -l"))

    def wait_for_rounds(self, round_count: int) -> int:
        """Wait for `round_count` further rounds, and return the total."""
        expected_count = self.count_rounds() + round_count
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (actual_count := self.count_rounds()) < expected_count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"round {expected_count} took over {TIMEOUT_SECONDS} s")
            time.sleep(0.5)
        return actual_count

    def print_logs(self) -> None:
        for role in TARGETS:
            print(f"--- {role}", flush=True)
            subprocess.run([self._engine, "logs", "--tail", "15", self.get_name(role)])


def build_images(engine: str, options: list[str]) -> None:
    for target, image in IMAGES.items():
        command = [engine, "build", "--file", "docker/Dockerfile", "--target", target, *options]
        environment = os.environ | {"BUILDAH_FORMAT": "docker"}  # OCI images have no health check.
        subprocess.run([*command, "--tag", image, "."], check=True, cwd=CHECKOUT, env=environment)


def train_with_restarts(deployment: ContainerDeployment) -> None:
    """The run has no end of its own, so each restart interrupts it. Site b gets SIGKILL."""
    run_overrides = ("output=/state/run", "rounds=1000000", "faults.quorum=1")
    deployment.start_container("server", *HARDWARE, *TRAINING, *run_overrides)
    for site in "ab":
        deployment.start_container(site, *HARDWARE)
    for role, stop_command in (("a", "stop"), ("b", "kill"), ("server", "stop")):
        round_count = deployment.wait_for_rounds(ROUNDS_BETWEEN_RESTARTS)
        print(f"Restarting {role} after round {round_count}", flush=True)
        deployment.stop_container(role, stop_command)
        deployment.call_engine("start", deployment.get_name(role))
        deployment.run_shell(
            role, "test $(id -u) = 1000; grep -q '^[^ ]* / [^ ]* ro,' /proc/mounts"
        )
    deployment.wait_for_rounds(ROUNDS_BETWEEN_RESTARTS)
    deployment.stop_container("server")


def compare_with_simulation(deployment: ContainerDeployment) -> None:
    overrides = " ".join((*HARDWARE, *TRAINING, "clients.total=2", "engine=inprocess"))
    script = (
        "rounds=$(wc -l </state/run/metrics.jsonl); "
        f"fedcams run {overrides} rounds=$rounds output=/tmp/run >&2; "
        "cmp /state/run/model.safetensors /tmp/run/model.safetensors >&2; echo $rounds"
    )
    volumes = ("--volumes-from", deployment.get_name("server"))
    round_count = deployment.run_temporary_container(script, *HARDENING, *volumes)
    print(f"After {round_count} rounds, the model equals the simulation's.")


def check_images(engine: str, build_options: list[str]) -> None:
    build_images(engine, build_options)
    with ContainerDeployment(engine) as deployment:
        deployment.create_resource("network", "network", "--internal")
        deployment.create_kits()
        try:
            train_with_restarts(deployment)
            compare_with_simulation(deployment)
        except Exception:
            deployment.print_logs()
            raise


if __name__ == "__main__":
    check_images(sys.argv[1], sys.argv[2:])
