"""The same search for every strategy, on a validation split and a seed that no result uses."""

from collections.abc import Callable, Iterator

from trials import Trials, compute_accuracy

from conf.compose import compose_values, flatten
from conf.schema import SettingsError
from conf.typed import create_builder

TRIAL_COUNT = 12
SEED = 100
FACTORS = {"local.lr": 2, "strategy.server_lr": 2, "strategy.alpha": 3, "strategy.eps": 10}
INITIAL_VALUES = {"local.lr": 0.1}
INITIAL_VALUES_BY_STRATEGY = {
    # Its eps is under the root. This is where the other adaptive methods start, and it steps alike.
    "fedams": {"strategy.server_lr": 0.01, "strategy.eps": 1e-6},
    "fedcm": {"strategy.alpha": 0.1},  # The paper's.
}
FACTORS_BY_STRATEGY = {"fedams": {"strategy.eps": 100}}

Point = tuple[int, ...]
"""For each key, the power of its factor that multiplies its first value."""


def climb_hill(score_point: Callable[[Point], float], key_count: int) -> dict[Point, float]:
    """Try a neighbour of the best point that has one left, first the way that led to it."""
    steps = [
        tuple(sign * (axis == index) for axis in range(key_count))
        for index in range(key_count)
        for sign in (1, -1)
    ]
    origin = (0,) * key_count
    scores, last_steps = {origin: score_point(origin)}, {origin: steps[0]}

    def iterate_untried() -> Iterator[tuple[Point, Point]]:
        for point in sorted(scores, key=lambda point: -scores[point]):
            for step in (last_steps[point], *steps):
                neighbour = tuple(a + b for a, b in zip(point, step, strict=True))
                if neighbour not in scores:
                    yield neighbour, step

    while len(scores) < TRIAL_COUNT:
        point, step = next(iterate_untried())
        scores[point], last_steps[point] = score_point(point), step
    return scores


def tune_case(trials: Trials, preset: str, case: list[str]) -> list[tuple[float, list[str]]]:
    """Return each trial's accuracy and overrides, in order."""
    defaults = flatten(compose_values(case))
    strategy = defaults["strategy.name"]
    first = defaults | INITIAL_VALUES | INITIAL_VALUES_BY_STRATEGY.get(strategy, {})
    factors = FACTORS | FACTORS_BY_STRATEGY.get(strategy, {})
    keys = [key for key in factors if key in first]

    def format_overrides(point: Point) -> list[str]:
        values = (first[key] * factors[key] ** n for key, n in zip(keys, point, strict=True))
        return [f"{key}={value:.3g}" for key, value in zip(keys, values, strict=True)]

    def score_point(point: Point) -> float:
        split = ("data.validation=0.1", f"seed={SEED}")
        try:
            (member,) = trials.plan_runs(
                [f"experiment={preset}", *case, *split, *format_overrides(point)]
            )
            create_builder(member.settings)("strategy")
        except SettingsError:  # The step left the key's range.
            return 0.0
        return compute_accuracy(trials.complete_run(member)) or 0.0

    return [
        (value, format_overrides(point))
        for point, value in climb_hill(score_point, len(keys)).items()
    ]
