"""The interface of a data source."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

Tree = Any
"""A tensor, or any nesting of dictionaries, lists and tuples of tensors."""
Batch = tuple[Tree, Tree]
"""Inputs and targets. Each tensor in a tree of targets has the examples on axis 0."""
Survey = dict[str, Any]
"""JSON: all that a site sends about its data."""
SERVER = "(server)"
"""The site name of a deployment's server. It only evaluates, so no scaling uses its data."""
AMBIGUITY_KEY = "ambiguous_data"
"""The only key in the survey of a site that has an `AmbiguousDataError`."""

log = logging.getLogger("fedcams")


class DataError(ValueError):
    """Data can't be found or read. Raise it in `Source.survey` or `Source.load`.

    The message is printed without a traceback, and never leaves the site, so it may quote data.

    Example:
        raise fedcams.DataError(f"{path} has no column 'age'")
    """


class DescriptionMismatchError(DataError):
    """A site's data doesn't fit the description that a run already has."""

    def __init__(self, message: str, public_reason: str | None = None) -> None:
        """`public_reason` is sent to the server. The default, `message`, must not quote data."""
        super().__init__(message)
        self.public_reason = public_reason or message


class AmbiguousDataError(DescriptionMismatchError):
    """A file can be read in several ways. Release 0.1.0 chose one, and its runs still do."""


class Misfit(ValueError):
    """Some sites' data is incompatible with the others'. Raise it in `Source.describe`.

    Args:
        reasons: A message for each such site, by name. Each is sent to its site; the run stops.

    Example:
        raise fedcams.Misfit({"north": "it has 12 features, and the other sites have 10"})
    """

    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"site {site}: {reason}" for site, reason in reasons.items()))
        self.reasons = reasons


@dataclass(frozen=True, kw_only=True)
class Description:
    """The model's inputs and outputs. All sites get the same one; `description.json` stores it.

    Args:
        input_shape: The shape of one example's input.
        outputs: The number of classes, or of regression targets.
        classes: The class names in the order of their indices, or None for regression.
        preprocessing: JSON values that `Source.load` needs, such as means. The entry
            `"target": {"mean": m, "scale": s}` undoes a regression target's standardisation in
            metrics and predictions.

    Example:
        fedcams.Description(input_shape=(8,), outputs=2, classes=("no", "yes"))
    """

    input_shape: tuple[int, ...]
    outputs: int
    classes: tuple[str, ...] | None
    preprocessing: dict[str, Any] = field(default_factory=dict)

    def to_label_units(self, values: Tensor) -> Tensor:
        """Return regression outputs or targets with their standardisation undone."""
        if (target := self.preprocessing.get("target")) is None:
            return values
        restored: Tensor = values.double() * target["scale"] + target["mean"]
        return restored


class Examples(Protocol):
    def __len__(self) -> int: ...

    @property
    def labels(self) -> np.ndarray | None:
        """Each example's class, if it has one."""

    def iterate_batches(
        self, indices: Tensor, batch_size: int, generator: torch.Generator | None = None
    ) -> Iterator[Batch]:
        """Yield the examples at the CPU tensor `indices`, in order, on the run's device.

        A CPU `generator` marks training, and is the only source of randomness for augmentation.
        """


@dataclass(frozen=True, kw_only=True)
class Data:
    """One site's examples, which `Source.load` returns.

    Args:
        train: The training examples, such as `TensorExamples`.
        test: The test examples, or None.
        public: Whether all sites load the same data set, so that each takes only its partition.
        groups: The client of each training example, for `partition=natural`.
        test_groups: The same for each test example.
        test_person_count: The number of people in `test`. None counts each example as one.
        person_ids: The person of each training example. A validation split keeps people whole.

    Example:
        fedcams.Data(train=fedcams.TensorExamples(inputs, targets), test=None)
    """

    train: Examples
    test: Examples | None
    public: bool = False
    groups: np.ndarray | None = None
    test_groups: np.ndarray | None = None
    test_person_count: int | None = None
    person_ids: np.ndarray | None = None


class Source(ABC):
    """The base class of a data source, chosen with `data=custom data._target_=my_module.Arrays`.

    Before round 1 each site runs `survey`, the server runs `describe` on all surveys, and each
    site runs `load` with the result. A constructor parameter `path` gets the site's `data.path`.

    Example:
        class Arrays(fedcams.Source):
            def __init__(self, path):
                self.path = path

            def describe(self, surveys):
                return fedcams.Description(input_shape=(8,), outputs=2, classes=("no", "yes"))

            def load(self, description, device):
                x, y = (torch.tensor(np.load(self.path)[key], device=device) for key in "xy")
                return fedcams.Data(train=fedcams.TensorExamples(x, y), test=None)
    """

    def has_local_data(self) -> bool:
        """Return whether this machine has data to load. A deployment's server may have none."""
        return True

    def survey(self) -> Survey:
        """Return a JSON dictionary about the local data. It is sent to the server."""
        return {}

    def survey_for_server(self) -> Survey:
        """Return the survey that a site sends. It may withhold more than a local one needs to."""
        return self.survey()

    @abstractmethod
    def describe(self, surveys: Mapping[str, Survey]) -> Description:
        """Return the description for `surveys`, keyed by site, or raise `Misfit`. Open no file."""

    def adopt_description(
        self, description: Description, surveys: Mapping[str, Survey]
    ) -> Description:
        """Return the description for a run that starts from the model of an earlier one."""
        return description

    @abstractmethod
    def load(self, description: Description, device: torch.device) -> Data:
        """Return the local examples on `device`, encoded as `description` says."""


def require_private_source(source: Source) -> None:
    """A source that has a survey must know that the run is private."""
    kind = type(source)
    has_survey = (kind.survey, kind.survey_for_server) != (Source.survey, Source.survey_for_server)
    if has_survey and not getattr(source, "is_private", False):
        raise DataError(
            f"privacy.epsilon doesn't cover {kind.__name__}.survey. Remove that method, or give "
            "the class a parameter and an attribute `is_private`, and report no statistic of the "
            "data if it is true"
        )


def create_site_survey(source: Source, *, is_private: bool = False) -> Survey:
    """A node surveys for a resumed run too, so only `describe` may refuse ambiguous data."""
    if is_private:
        require_private_source(source)
    try:
        return source.survey_for_server()
    except AmbiguousDataError as error:
        log.warning("A new run can't use this data: %s", error)
        return {AMBIGUITY_KEY: error.public_reason}
