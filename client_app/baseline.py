"""`eval.local_baselines`: a model that one client trains alone, beside the federation's.

It has the same initial weights, batches, server optimiser and choice of the best round.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from client_app.training.local_model import TrainingJob
from client_app.training.trainer import Trainer
from strategies.algorithm import Algorithm, Correction, State, add_prefix, strip_prefix
from strategies.fedavg import FedAvg
from strategies.round.aggregation import BufferChanges, ClientUpdate, WeightedMean
from strategies.round.server import Weights


class LocalBaseline:
    def __init__(self, algorithm: Algorithm, initial_weights: Weights, trainer: Trainer) -> None:
        # A correction of clients' drift has nothing to correct in a client that is alone.
        self._algorithm = FedAvg() if algorithm.corrects_clients else algorithm
        self._initial_weights, self._trainer = initial_weights, trainer

    def get_weights(self, state: State, prefix: str = "best") -> Weights:
        tensors = strip_prefix(prefix, state)
        weights = Weights.from_tensors(tensors) if tensors else self._initial_weights
        return weights.to(self._initial_weights.model.device)

    def train_round(
        self,
        state: State,
        job: TrainingJob,
        validate: Callable[[Weights], float | None],
    ) -> State:
        """Return the state after one more round on the examples of the federated `job`."""
        algorithm, (model, buffers) = self._algorithm, self.get_weights(state, "last")
        job = replace(
            job,
            model=model,
            buffers=buffers,
            correction=Correction(),
            optimizer_state=strip_prefix("local_optimizer", state),
        )
        (result,) = self._trainer.train_clients([job])
        update = ClientUpdate(
            delta=result.delta,
            buffer_changes=BufferChanges.compute([], [], model.device),
            weight=1,
            lr_sum=job.lr * job.step_count,
            loss=0,
            step_count=job.step_count,
        )
        (mean := WeightedMean(algorithm, model, [])).add_update(update)
        stored = {name: t.to(model.device) for name, t in strip_prefix("optimizer", state).items()}
        round = int(state.get("round", 0)) + 1
        optimizer = stored or algorithm.init(model)
        model, optimizer = algorithm.step(model, optimizer, mean.compute_cohort(1), round)
        last = Weights(model, result.buffers).to_tensors()
        state = {**state, **add_prefix("last", last), **add_prefix("optimizer", optimizer)}
        state |= add_prefix("local_optimizer", result.optimizer_state)
        loss = validate(Weights(model, result.buffers))
        if loss is None or loss < float(state.get("loss", math.inf)):
            state |= add_prefix("best", {name: tensor.clone() for name, tensor in last.items()})
            state["loss"] = torch.tensor(math.inf if loss is None else loss, dtype=torch.float64)
        return state | {"round": torch.tensor(round)}
