"""Configures `flwr run .` in this checkout's virtual environment.

`install` writes defaults that every Python process of the environment starts with. `stop`
terminates the SuperLink that `flwr run` leaves running.
"""

import random
import sys
import sysconfig
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = Path(sys.prefix) / "flwr"
# Otherwise `flwr run` sends its requests for the local SuperLink to `http_proxy`.
BYPASS_PROXY = (
    "import os; hosts = os.environ.get('no_proxy', os.environ.get('NO_PROXY', '')); "
    "os.environ['no_proxy'] = hosts if {'*', '127.0.0.1'} & set(hosts.split(',')) "
    "else f'127.0.0.1,localhost,{hosts}'.rstrip(',')\n"
)


def install_defaults() -> None:
    # A SuperLink keeps the directory and environment of its first start, so use one per checkout.
    HOME.mkdir(exist_ok=True)
    port = HOME / "port"
    if not port.exists():
        port.write_text(str(random.randrange(20_000, 30_000)))
    defaults = {
        "FEDCAMS_HOME": str(CHECKOUT),
        "FLWR_HOME": str(HOME),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": port.read_text(),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_TELEMETRY_ENABLED": "0",
    }
    scripts = sysconfig.get_path("scripts")  # Flower starts its other programs by name.
    line = (
        f"import os; os.environ.update({{**{defaults!a}, **os.environ}}); "
        f"os.environ['PATH'] = {scripts!a} + os.pathsep + os.environ.get('PATH', '')\n"
    )
    Path(sysconfig.get_path("purelib"), "fedcams-flwr.pth").write_text(line + BYPASS_PROXY)


def stop_superlink() -> None:
    database = str(HOME / "local-superlink" / "state.db")
    for process in psutil.process_iter(["cmdline"]):
        if database in (process.info["cmdline"] or ()):
            process.terminate()


if __name__ == "__main__":
    {"install": install_defaults, "stop": stop_superlink}[sys.argv[1]]()
