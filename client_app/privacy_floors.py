"""The privacy settings that a server can make stricter than a site's, but not weaker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from client_app.validation import ConfigRejectedError
from conf.schema import Component, Privacy
from storage.privacy_ledger import LEDGER_FILE, read_ledger, update_ledger

SITE_EPSILON_KEYS = ("privacy.epsilon", "privacy.delta", "privacy.max_total_epsilon")
# Naming a column in one of these exempts it from the detection of people, unless a server did.
_DECLARING_KEYS = ("categorical", "features", "owner", "group_column")


def apply_epsilon_limits(
    values: dict[str, Any], server: Privacy, local: Mapping[str, Any], state_directory: Path
) -> None:
    """Set the lower of the server's and the site's epsilon and delta in the settings `values`.

    The site's `privacy.max_total_epsilon` is stored, and then holds without the setting too.
    """
    site_epsilon, site_delta, limit = map(local.get, SITE_EPSILON_KEYS)
    stored_limit = read_ledger(path := state_directory / LEDGER_FILE).max_total_epsilon
    if limit not in (None, stored_limit):
        with update_ledger(path) as ledger:
            ledger.max_total_epsilon = limit
    limit = limit or stored_limit
    is_required = bool(site_epsilon or site_delta or limit)
    if server.epsilon is None:
        if is_required:
            raise ConfigRejectedError(
                "this site requires differential privacy: set privacy.epsilon at the server"
            )
        return
    if server.unit != "example":
        raise ConfigRejectedError("privacy.unit=client is for simulations")
    epsilon = min(server.epsilon, site_epsilon or server.epsilon)
    if limit is not None and epsilon > limit:
        raise ConfigRejectedError(
            f"privacy.epsilon={epsilon:g} is above this site's privacy.max_total_epsilon={limit:g}"
        )
    # A large delta would make any epsilon meaningless.
    delta = min(server.delta, site_delta or Privacy().delta) if is_required else server.delta
    values["privacy"] |= {"epsilon": epsilon, "delta": delta, "max_total_epsilon": None}
    # These splits go by position, so one example would move others. Nothing is scored anyway.
    values["data"] |= {key: 0.0 for key in ("holdout", "validation") if key in values["data"]}


def apply_privacy_floors(
    data: Component, server_data: Component, template: Component, local: Mapping[str, Any]
) -> Component:
    """Return `data` with the stricter of the server's and the site's value of each floor.

    Args:
        data: The validated settings of the group `data`, with the site's overrides.
        server_data: The server's settings of that group.
        template: The YAML file of that group on the site's machine.
        local: The site's command-line settings, by dotted key.
    """
    result, site_ignore = dict(data), []
    if "ignore" in template or isinstance(data.get("ignore"), list):
        site_ignore = _list_names(template.get("ignore")) + _list_names(local.get("data.ignore"))
        result["ignore"] = list(dict.fromkeys(site_ignore + _list_names(server_data.get("ignore"))))
    site_count, server_count = local.get("data.min_count"), server_data.get("min_count")
    # A server that keeps the default has not asked for more than the site's value.
    is_requested = isinstance(server_count, int) and server_count != template.get("min_count")
    if is_requested and isinstance(site_count, int):
        result["min_count"] = max(site_count, server_data["min_count"])
    # Without their names, columns such as `patient_id` would not be recognised as identifiers.
    if data.get("has_header") is False and local.get("data.has_header", template.get("has_header")):
        raise ConfigRejectedError(
            "the server asks for data.has_header=false. If this site's file has no header, add "
            "that to this site's command"
        )
    if "group_column" in template:
        result |= _restrict_columns(result, template, local, site_ignore)
    return result


def _restrict_columns(
    data: Component, template: Component, local: Mapping[str, Any], site_ignore: list[str]
) -> Component:
    """Return the settings by which `ColumnPrivacy` tells the site's choices from the server's."""
    # This imports Polars, which only tables need.
    from workloads.data.table.reading import normalize_column_name

    ignored_keys = set(map(normalize_column_name, site_ignore))
    for name in ("label", "input"):
        column = data.get(name)
        if column is not None and normalize_column_name(str(column)) in ignored_keys:
            raise ConfigRejectedError(
                f"data.{name}={column} names a column in this site's data.ignore"
            )
    group_column = local.get("data.group_column", template["group_column"])
    # Only a site can say, with `false`, that each of its rows is a different person.
    if group_column is None and isinstance(data["group_column"], str):
        group_column = data["group_column"]
    result = {"group_column": group_column}
    server_columns = [
        column
        for name in _DECLARING_KEYS
        for column in _list_names((data | result).get(name))
        if column not in _list_names(local.get(f"data.{name}", template.get(name)))
    ]
    site_columns = {
        normalize_column_name(column)
        for name in ("categorical", "features")
        for column in _list_names(local.get(f"data.{name}", template.get(name)))
    }
    server_columns = [
        column for column in server_columns if normalize_column_name(column) not in site_columns
    ]
    for name, columns in (("site_ignore", site_ignore), ("server_columns", server_columns)):
        if columns or name in data:
            result[name] = columns
    return result


def _list_names(value: Any) -> list[str]:
    """Return the column names in a setting that holds none, one or a list of them."""
    values = value if isinstance(value, list | tuple) else [value]
    return [str(name) for name in values if name is not None]
