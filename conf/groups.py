"""The groups and their choices, read without importing Hydra."""

from pathlib import Path

from conf.schema import SettingsError

CONFIG_DIRECTORY = Path(__file__).resolve().parent


def list_groups(config_dir: Path | None = None) -> dict[str, list[str]]:
    """Return the built-in choices, and those in a user's `config_dir`."""
    if config_dir is not None and not config_dir.is_dir():
        raise SettingsError(f"--config-dir {config_dir} is not a directory")
    choices: dict[str, list[str]] = {}
    for directory in filter(None, (CONFIG_DIRECTORY, config_dir)):
        for path in sorted(directory.glob("*/*.yaml")):
            choices.setdefault(path.parent.name, []).append(path.stem)
    return choices
