"""Federated PyTorch training over slow links. Start with `help(fedcams.run_simulation)`."""

import random
from importlib import import_module
from typing import TYPE_CHECKING

# Names load on first use, so that importing is quick. Type checkers read the imports below.
_EXPORTS = {
    "fedcams.api": ("run_simulation", "run_sweep", "SimulationResult", "SweepResult"),
    "fedcams.trained": ("load_model", "TrainedModel"),
    "strategies.aggregator": ("Aggregator",),
    "strategies.algorithm": ("Algorithm", "Cohort", "Correction"),
    "strategies.flower.named": (
        *("FedAMS", "FedAMSGrad", "FedCAMS", "FedCM", "FedAvg", "FedAvgM", "DiLoCo"),
        *("FedAdam", "FedYogi", "FedAdagrad", "FedProx", "SCAFFOLD", "FedDyn", "FedNova"),
    ),
    "strategies.flower.mod": ("mod",),
    "strategies.flower.optimizer": ("correct",),
    "compression.codec": ("Codec", "Layout"),
    "compression.errors": ("WireError",),
    "compression.scheme": ("Scheme",),
    "workloads.source": ("Source", "Description", "Data", "DataError", "Misfit"),
    "workloads.task": ("Task",),
    "workloads.tensors": ("TensorExamples",),
}

if TYPE_CHECKING:
    # fmt: off
    # isort: off
    from fedcams import report as report
    from fedcams.api import *  # noqa: F403
    from fedcams.trained import TrainedModel as TrainedModel, load_model as load_model
    from strategies.aggregator import Aggregator as Aggregator
    from strategies.algorithm import Algorithm as Algorithm, Cohort as Cohort
    from strategies.algorithm import Correction as Correction
    from strategies.flower.named import *  # noqa: F403
    from strategies.flower.mod import mod as mod
    from strategies.flower.optimizer import correct as correct
    from compression.codec import Codec as Codec, Layout as Layout
    from compression.errors import WireError as WireError
    from compression.scheme import Scheme as Scheme
    from workloads.source import Data as Data, DataError as DataError, Misfit as Misfit
    from workloads.source import Description as Description, Source as Source
    from workloads.task import Task as Task
    from workloads.tensors import TensorExamples as TensorExamples
    # fmt: on
else:
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name):
        if name == "report":
            return import_module("fedcams.report")
        for module, names in _EXPORTS.items():
            if name in names:
                state = random.getstate()  # Importing rich, as Flower does, draws from it.
                value = getattr(import_module(module), name)
                random.setstate(state)
                return value
        raise AttributeError(f"module 'fedcams' has no attribute {name!r}")

    def __dir__():
        return __all__
