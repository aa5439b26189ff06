"""The strategies under their public names."""

import dataclasses
import inspect
from typing import TypeVar

from strategies.flower.app_strategy import AppStrategy
from strategies.flower.config import ALGORITHMS

_SHARED_DOCSTRING = """{summary}

A Flower `Strategy` for the Message API. {client_changes}
`x` is the global model, `d` a client's update, and `D` the weighted mean of the updates.

{rule}

Args:
    {arguments}: The rule's hyperparameters, with their defaults.
    compression: "none", "sign", "topk" (with `ratio=`) or "twoway" (with `coarseness=`); by default
        "{compression}". All but "none" need `ClientApp(mods=[fedcams.mod])`.
    weighting: "examples" weights updates by their example counts, and "uniform" equally.
    aggregation: "mean", or a rule that tolerates bad nodes and ignores `weighting`: "median",
        "trimmed_mean", "nnm_trimmed_mean" or a `fedcams.Aggregator`, with `fraction=` or
        `bad_count=`. Each round's metrics then list the `discounted` node ids.
    buffers: Names or glob patterns of float arrays to average instead of stepping. BatchNorm's
        statistics and integer arrays are found without it.
    frozen: Names or glob patterns of arrays that keep their initial values exactly. With
        `fedcams.mod` and compression or a correction, they are sent once.
    quorum: The fraction of a cohort whose updates a round needs. Below it the round is retried,
        and the third failure raises RuntimeError. With 0, any number will do.
    seed: The seed of the cohorts and of the codecs' random numbers.
    **arguments: Those of Flower's `FedAvg`, such as `fraction_train`.

Raises:
    TypeError: For an unknown argument.
    ValueError: For a value out of range, or a compression with which the algorithm diverges.

Example:
    strategy = fedcams.{name}(fraction_train=0.1, frozen=["backbone.*"])
    result = strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=50)
"""

_Strategy = TypeVar("_Strategy", bound=type[AppStrategy])


def _extend_docstring(strategy: _Strategy) -> _Strategy:
    algorithm = ALGORITHMS[strategy.algorithm]
    client_changes = "Clients need no change."
    if algorithm.corrects_clients:
        client_changes = "Clients need `fedcams.mod` and `fedcams.correct`."
    elif strategy.default_compression != "none":
        client_changes = "Clients need `fedcams.mod`."
    strategy.__doc__ = _SHARED_DOCSTRING.format(
        name=strategy.__name__,
        summary=strategy.__doc__,
        client_changes=client_changes,
        rule=inspect.getdoc(algorithm),
        arguments=", ".join(f"{f.name}={f.default}" for f in dataclasses.fields(algorithm)),
        compression=strategy.default_compression,
    )
    return strategy


@_extend_docstring
class FedAMS(AppStrategy):
    """FedAMS (Wang, Lin and Chen, 2022): AMSGrad on the server, with a lower bound on `vmax`."""

    algorithm = "FedAMS"


@_extend_docstring
class FedAMSGrad(AppStrategy):
    """FedAMSGrad (Wang, Lin and Chen, 2022): AMSGrad on the server."""

    algorithm = "FedAMSGrad"


@_extend_docstring
class FedCAMS(AppStrategy):
    """FedCAMS (Wang, Lin and Chen, 2022): FedAMS with compressed uploads and error feedback."""

    algorithm = "FedAMS"
    default_compression = "sign"


@_extend_docstring
class FedCM(AppStrategy):
    """FedCM (Xu et al., 2021): clients mix the server's momentum into each local step."""

    algorithm = "FedCM"


@_extend_docstring
class FedAvg(AppStrategy):
    """FedAvg (McMahan et al., 2017): the server applies the mean update."""

    algorithm = "FedAvg"


@_extend_docstring
class FedAvgM(AppStrategy):
    """FedAvgM (Hsu, Qi and Brown, 2019): momentum on the server."""

    algorithm = "FedAvgM"


@_extend_docstring
class DiLoCo(AppStrategy):
    """DiLoCo (Douillard et al., 2023): Nesterov momentum on the server, for clients with AdamW."""

    algorithm = "DiLoCo"


@_extend_docstring
class FedAdam(AppStrategy):
    """FedAdam (Reddi et al., 2021): Adam on the server."""

    algorithm = "FedAdam"


@_extend_docstring
class FedYogi(AppStrategy):
    """FedYogi (Reddi et al., 2021): Yogi on the server."""

    algorithm = "FedYogi"


@_extend_docstring
class FedAdagrad(AppStrategy):
    """FedAdagrad (Reddi et al., 2021): Adagrad on the server."""

    algorithm = "FedAdagrad"


@_extend_docstring
class FedProx(AppStrategy):
    """FedProx (Li et al., 2020): a proximal term in each client's objective."""

    algorithm = "FedProx"


@_extend_docstring
class SCAFFOLD(AppStrategy):
    """SCAFFOLD (Karimireddy et al., 2020): control variates correct client drift."""

    algorithm = "Scaffold"


@_extend_docstring
class FedDyn(AppStrategy):
    """FedDyn (Acar et al., 2021): a dynamic regulariser in each client's objective."""

    algorithm = "FedDyn"


@_extend_docstring
class FedNova(AppStrategy):
    """FedNova (Wang et al., 2020): updates are normalised by each client's amount of local work."""

    algorithm = "FedNova"
