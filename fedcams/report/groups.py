"""Group the seeds of each setting, and name each group by the keys in which it differs."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from conf.schema import COMPONENTS
from conf.typed import OBJECT_PREFIX
from fedcams.report.runs import Run
from fedcams.report.text import escape_controls, format_setting, get_natural_key

CHOICES = (*COMPONENTS, "tracking", "aggregation", "attack")
INCIDENTAL_KEYS = ("engine", "workers", "threads", "tracking")
_CODE_MARK = " [code changed]"
_CODEC_NAMES = {"topk": "top-k", "twoway": "two-way"}

Settings = dict[str, str]


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed.

    Attributes:
        differences: The settings that distinguish it: {"strategy": "fedcm", "local.lr": "0.1"}.
        runs: One `Run` for each seed.
        label: Its name in exported figures and LaTeX: "FedCM, local.lr=0.1".
        changed_components: The components, such as "strategy", whose source hash changed within
            one of its runs, or differs from that of another run with the same component.
    """

    differences: Settings
    runs: tuple[Run, ...]
    label: str = ""
    has_custom_label: bool = False
    changed_components: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """Its differences as overrides: "strategy=fedcm local.lr=0.1"."""
        return format_overrides(self.differences)

    @property
    def row_name(self) -> str:
        """Its name in the terminal and the page, with the algorithm that ran if that is another."""
        name = self.label if self.has_custom_label else self.name
        settings = format_settings(self.runs[0])
        strategy, algorithm = settings["strategy"], _get_algorithm_name(settings)
        if not self.has_custom_label and {strategy, algorithm.lower()} == {"fedams", "fedcams"}:
            name += f" ({algorithm})"
        return name + _CODE_MARK * bool(self.changed_components)

    @property
    def longest_runs(self) -> tuple[Run, ...]:
        """The finished runs, or else those with the most rounds: the others would bias a mean."""
        if finished_runs := tuple(run for run in self.runs if run.finished):
            return finished_runs
        round_count = max(run.rounds for run in self.runs)
        return tuple(run for run in self.runs if run.rounds == round_count)


def format_overrides(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """Return one group for each distinct setting, sorted by name. No group has a seed twice."""
    by_settings: dict[frozenset[tuple[str, str]], list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: get_natural_key(get_seed(run))):
        by_settings[frozenset(format_settings(run).items())].append(run)
    names = _find_differences([format_settings(members[0]) for members in by_settings.values()])
    root = Path(os.path.commonpath([run.directory.resolve().parent for run in runs]))
    changed_sources = _find_changed_sources(runs)
    groups = []
    for name, members in zip(names, by_settings.values(), strict=True):
        for extra, seeds in _split_repeated_seeds(members, root):
            sources = {source for run in seeds for source, _ in _iterate_sources(run)}
            changed = sorted(component for component, *_ in sources & changed_sources)
            differences = name | extra or {"strategy": format_settings(seeds[0])["strategy"]}
            groups.append(Group(differences, tuple(seeds), changed_components=tuple(changed)))
    return add_default_labels(sorted(groups, key=lambda group: get_natural_key(group.name)))


def add_default_labels(groups: Sequence[Group], omitted_keys: Sequence[str] = ()) -> list[Group]:
    """Label each group as a paper would. Groups whose labels would be equal keep their names."""
    labels = [_format_label(group, omitted_keys) for group in groups]
    counts = Counter(labels)
    return [
        replace(group, label=label if label and counts[label] == 1 else group.row_name)
        for group, label in zip(groups, labels, strict=True)
    ]


def _format_label(group: Group, omitted_keys: Sequence[str]) -> str:
    settings = format_settings(group.runs[0])
    remaining = {k: value for k, value in group.differences.items() if k not in omitted_keys}
    method_keys = remaining.keys() & {"strategy", "strategy._target_", "compression"}
    parts = []
    if method_keys or not remaining:
        codec = settings.get("compression", "none")
        suffix = "" if codec == "none" else f" ({_CODEC_NAMES.get(codec, codec)})"
        parts.append(_get_algorithm_name(settings) + suffix)
    parts += (
        f"{key.removeprefix('strategy.').removeprefix('compression.')}={value}"
        for key, value in remaining.items()
        if key not in method_keys
    )
    return ", ".join(parts) + _CODE_MARK * bool(group.changed_components)


def _get_algorithm_name(settings: Settings) -> str:
    """FedCAMS is FedAMS with a compressed upload and error feedback, whichever was typed."""
    strategy, codec = settings["strategy"], settings.get("compression", "none")
    if strategy in ("fedams", "fedcams"):
        if codec == "none" or settings.get("compression.error_feedback") == "false":
            return "FedAMS"
        return "FedCAMS" if strategy == "fedcams" or codec in ("sign", "topk") else "FedAMS"
    class_name = settings.get("strategy._target_", "").rpartition(".")[2]
    if strategy == "scaffold":
        return "SCAFFOLD"
    return class_name if class_name[:1].isupper() else strategy


def _iterate_sources(run: Run) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each component with the settings that determine its code, and its source hash."""
    settings = format_settings(run)
    for line in run.provenance:
        for component, source_hash in line["sources"].items():
            keys = sorted(key for key in settings if key.partition(".")[0] == component)
            if component == "strategy":  # Unlike a model's, its settings choose no further classes.
                is_imported = not is_object(settings.get("strategy._target_", ""))
                keys = ["strategy", "strategy._target_"] if is_imported else ["strategy"]
            yield (component, *(settings.get(key, "") for key in keys)), source_hash


def is_object(target: str) -> bool:
    """Return whether a `_target_` is a Python object's, which has a digest of its fields."""
    return target.startswith(OBJECT_PREFIX)


def _find_changed_sources(runs: Sequence[Run]) -> set[tuple[str, ...]]:
    distinct_pairs = {pair for run in runs for pair in _iterate_sources(run)}
    hash_counts = Counter(source for source, _ in distinct_pairs)
    return {source for source, count in hash_counts.items() if count > 1}


def get_seed(run: Run) -> str:
    return format_setting(run.settings.get("seed"))


def format_settings(run: Run) -> Settings:
    """Return the settings that determine a run's results, except its seed, as they are typed."""
    return {
        key: value
        for key, value in format_all_settings(run).items()
        if key.partition(".")[0] not in (*INCIDENTAL_KEYS, "seed", "output")
        and not (key.endswith(".seed") and value == get_seed(run))
    }


def format_all_settings(run: Run) -> Settings:
    choices = {f"{choice}.name": choice for choice in CHOICES}
    return {
        choices.get(key) or escape_controls(key): format_setting(value)
        for key, value in run.settings.items()
    }


def find_varying_keys(settings: Sequence[Settings]) -> list[str]:
    """Return the keys whose values differ among `settings`, the config groups first."""
    keys = dict.fromkeys([*CHOICES, *(key for values in settings for key in values)])
    return [key for key in keys if len({values.get(key) for values in settings}) > 1]


def _find_differences(settings: Sequence[Settings]) -> list[Settings]:
    names: list[Settings] = [{} for _ in settings]
    for key in find_varying_keys(settings):
        if key == "compression" and all(map(_has_default_codec, settings)):
            continue
        # A key such as strategy.eps distinguishes only runs of the same strategy.
        config_group = key.partition(".")[0]
        choices = [values.get(config_group) if config_group != key else None for values in settings]
        values_by_choice = defaultdict(set)
        for choice, values in zip(choices, settings, strict=True):
            values_by_choice[choice].add(values.get(key))
        for name, choice, values in zip(names, choices, settings, strict=True):
            if key in values and len(values_by_choice[choice]) > 1:
                name[key] = values[key]
    readable = [{k: value for k, value in name.items() if not is_object(value)} for name in names]
    return readable if len(set(map(format_overrides, readable))) == len(names) else names


def _has_default_codec(settings: Settings) -> bool:
    return settings.get("compression") == ("sign" if settings["strategy"] == "fedcams" else "none")


def _split_repeated_seeds(runs: list[Run], root: Path) -> Iterable[tuple[Settings, list[Run]]]:
    """A repeated seed is not a new sample: separate such runs by engine, or else by directory."""
    if _has_distinct_seeds(runs):
        yield {}, runs
        return
    # Only a tracker's name is used, because its address may contain a password.
    incidental = [
        {key: values[key] for key in INCIDENTAL_KEYS if key in values}
        for values in map(format_all_settings, runs)
    ]
    by_name = defaultdict(list)
    for name, run in zip(_find_differences(incidental), runs, strict=True):
        by_name[tuple(name.items())].append(run)
    for items, members in by_name.items():
        if _has_distinct_seeds(members):
            yield dict(items), members
        else:
            for run in members:
                directory = format_setting(run.directory.resolve().relative_to(root).as_posix())
                yield dict(items) | {"output": directory}, [run]


def _has_distinct_seeds(runs: Sequence[Run]) -> bool:
    return len(set(map(get_seed, runs))) == len(runs)
