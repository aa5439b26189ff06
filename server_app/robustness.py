"""A run's `aggregation=` and `attack=`: their refusals, and their effect on its rounds."""

from collections.abc import Sequence
from dataclasses import replace

from compression.scheme import Scheme
from conf.schema import Settings, SettingsError
from conf.typed import build
from server_app.progress import Record
from strategies.aggregator import Aggregator
from strategies.algorithm import Algorithm
from strategies.round.attacks import Attack, LabelFlip, UpdateAttack, select_attackers
from strategies.round.coordinator import RoundCoordinator, RoundPolicy
from strategies.round.robust_mean import RobustAggregation
from workloads.workload import Workload


class Robustness:
    def __init__(self, settings: Settings, algorithm: Algorithm, scheme: Scheme) -> None:
        self._seed, self._attackers = settings.seed, frozenset[int]()
        self._aggregation: RobustAggregation | None = None
        self._attack: Attack | None = None
        self.components: dict[str, object] = {}
        """The aggregator and the attack, by group. Empty for a run with neither."""
        if "_target_" in settings.aggregation:
            aggregator = build("aggregation", settings.aggregation)
            if not isinstance(aggregator, Aggregator):
                target = settings.aggregation["_target_"]
                raise SettingsError(f"aggregation._target_={target} is not a fedcams.Aggregator")
            aggregator.check_combination(algorithm, scheme)
            self._aggregation = RobustAggregation(aggregator)
            self.components["aggregation"] = aggregator
        if "_target_" in settings.attack:
            self._attack = self.components["attack"] = build("attack", settings.attack)
        if isinstance(self._attack, UpdateAttack) and settings.privacy.secure_aggregation is True:
            raise SettingsError(
                f"attack={settings.attack['name']} replaces single updates at the server, which "
                "privacy.secure_aggregation=true hides from it"
            )
        self.check_federation(settings, is_simulated=True)

    @property
    def label_flip_fraction(self) -> float:
        return self._attack.fraction if isinstance(self._attack, LabelFlip) else 0.0

    def check_federation(self, settings: Settings, *, is_simulated: bool) -> None:
        if self._attack is not None and not is_simulated:
            raise SettingsError(
                f"attack={settings.attack['name']} is for simulations, not for a deployment"
            )
        if self._aggregation is None:
            return
        size = settings.clients.max_cohort_size
        if size < (min_size := self._aggregation.aggregator.min_cohort_size):
            raise SettingsError(
                f"aggregation={settings.aggregation['name']} needs at least {min_size} clients in "
                f"a round, so that the honest ones are a majority, but a round has {size}"
            )

    def check_workload(self, workload: Workload) -> None:
        if isinstance(self._attack, LabelFlip):
            labels = workload.data.train.labels
            if not workload.description.classes or labels is None or labels.ndim > 1:
                raise SettingsError("attack=label_flip needs data with one class for each example")

    def adapt_policy(self, policy: RoundPolicy, population: int) -> RoundPolicy:
        if self._aggregation is not None:
            policy = self._aggregation.adapt_policy(policy)
        if (attack := self._attack) is not None:
            self._attackers = select_attackers(attack.fraction, population, self._seed)
        if not isinstance(attack, UpdateAttack):
            return policy
        return replace(
            policy,
            create_mean=lambda server: attack.wrap_mean(
                policy.create_mean(server), self._attackers
            ),
        )

    def describe_round(self, coordinator: RoundCoordinator) -> Record:
        """Return the keys that a round's row gains."""
        clients: dict[str, Sequence[int]] = {}
        if self._aggregation is not None:
            clients["discounted"] = self._aggregation.discounted_clients
        if self._attack is not None:
            clients["attackers"] = [c for c in coordinator.accepted if c in self._attackers]
        return {key: [coordinator.names[c] for c in ids] for key, ids in clients.items()}
