"""`fedcams node --check`: tests a site without joining the run or sending any of its data."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import msgspec
import torch

from client_app.site import LocalSite
from conf.compose import compose
from conf.schema import COMPONENTS, ClientSettings
from conf.session import get_site_settings
from conf.typed import create_builder
from fedcams.deploy.kits import Address, Kit
from fedcams.deploy.node import create_connection, create_site, create_state_directory
from strategies.round import wire
from workloads.device import choose_device, get_device_name
from workloads.source import AMBIGUITY_KEY, DataError, Source, create_site_survey
from workloads.workload import Workload, pin_model

T = TypeVar("T")
# Some choices have no default for these.
_REQUIRED_KEYS = ("._target_", "model.pretrained", "partition.by", "privacy.epsilon")


class NodeCheck:
    def __init__(
        self, kit: Kit, overrides: Sequence[str], state_directory: Path, config_dir: Path | None
    ) -> None:
        self._kit, self._config_dir = kit, config_dir
        self._site: LocalSite = create_site(kit, overrides, state_directory, config_dir)
        self._failure_count = 0

    def run_checks(self, server: Address) -> bool:
        """Print a line for each check, and return whether all passed."""
        self._run_check("state", self._check_state_directory)
        device = self._run_check("device", self._check_device)
        settings = self._run_check("connection", lambda: self._check_connection(server))
        settings = self._run_check("settings", lambda: self._check_settings(settings))
        if settings is not None:
            survey = self._run_check("data", lambda: self._check_data(settings))
            if survey is not None and device is not None:
                self._run_check("model", lambda: self._check_model(settings, device))
            if survey is not None:
                round_content = (
                    "scores and, masked if the run has secure aggregation, its update, its number "
                    "of examples and its loss"
                )
                if settings.privacy.epsilon is not None:
                    round_content = "noisy update, its noisy count and the epsilon spent"
                print(
                    "\nIn a run, this site would send its name, its device's name and this survey:"
                    f"\n{msgspec.json.format(survey).decode()}\n"
                    f"Each round adds its {round_content}. This check sent none of that."
                )
        return not self._failure_count

    def _run_check(self, name: str, check: Callable[[], tuple[T, str]]) -> T | None:
        try:
            result, text = check()
        except Exception as error:  # A site's own code may raise anything.
            self._failure_count += 1
            _print_result("FAILED", name, str(error) or repr(error))
            return None
        _print_result("ok", name, text)
        return result

    def _check_state_directory(self) -> tuple[None, str]:
        create_state_directory(self._site.state_directory)
        return None, f"{self._site.state_directory} is writable"

    def _check_device(self) -> tuple[torch.device, str]:
        device = choose_device(self._site.overrides.get("device", "auto"))
        matrix = torch.ones(8, 8, device=device)
        (matrix @ matrix).sum().item()
        return device, get_device_name(device)

    def _check_connection(self, server: Address) -> tuple[ClientSettings, str]:
        with closing(create_connection(self._kit, server)) as connection:
            frame, server_time = connection.fetch_settings()
        offset = time.time() - server_time
        direction = "ahead of" if offset > 0 else "behind"
        _print_result("ok", "clock", f"{abs(offset):.1f} s {direction} the server's")
        hello: wire.Hello = wire.unpack(frame, wire.Hello)
        settings = msgspec.json.decode(hello.settings.data, type=ClientSettings)
        return settings, f"{server} accepts this site's key"

    def _check_settings(self, settings: ClientSettings | None) -> tuple[ClientSettings, str]:
        origin, overrides = "the server's", self._site.overrides
        if settings is None:
            if "data" not in overrides:
                raise ValueError(
                    "the run's are unknown without the server. To test the data now, add them, "
                    "as in data=csv data.label=COLUMN"
                )
            choices = [f"{key}={value}" for key, value in overrides.items() if key in COMPONENTS]
            required = [f"{k}={v}" for k, v in overrides.items() if k.endswith(_REQUIRED_KEYS)]
            settings = get_site_settings(compose([*choices, *required], self._config_dir))
            origin = "the defaults"
        settings = self._site.apply_overrides(settings)
        names = f"data={settings.data.get('name')} model={settings.model.get('name')}"
        return settings, f"{origin}, with this site's overrides: {names}"

    def _check_data(self, settings: ClientSettings) -> tuple[bytes, str]:
        source = create_builder(settings)("data")
        survey = create_site_survey(source, is_private=bool(settings.privacy.epsilon))
        if AMBIGUITY_KEY in survey:
            raise DataError(survey[AMBIGUITY_KEY])
        path = settings.data.get("path")
        return msgspec.json.encode(survey), f"read {path}" if path else "surveyed"

    def _check_model(self, settings: ClientSettings, device: torch.device) -> tuple[None, str]:
        build = create_builder(settings)
        source: Source = build("data")
        try:
            description = source.describe({self._site.name: source.survey()})
        except ValueError as error:  # For example, this site has one class and others have more.
            return None, f"not tried, because this site's data alone doesn't define one: {error}"
        description = pin_model(settings.model, description, is_new_run=True)
        data = Workload(build, description, settings.seed, device).data
        counts = f"{len(data.train):,} training and {len(data.test or ()):,} test examples"
        return None, f"it runs on the data, which has {counts}"


def _print_result(result: str, name: str, text: str) -> None:
    print(f"{result:<7}{name:<11}{text}", flush=True)
