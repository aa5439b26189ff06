"""A run's model, applied to new files with the run's preprocessing."""

import inspect
import logging
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from conf.compose import flatten
from conf.schema import Settings, SettingsError
from conf.stored import load_stored_settings
from conf.typed import OBJECT_PREFIX, OBJECT_TARGETS, build, resolve
from fedcams.objects import Model, TaskLike, create_target
from server_app.checkpoint_model import is_model_file_current, load_checkpoint_weights
from workloads.data.agreement import format_list
from workloads.data.table.options import Decimal, ReadOptions
from workloads.device import choose_device, move_input
from workloads.language import is_tokenized
from workloads.source import DataError, Description, Tree
from workloads.task import Task, get_main_output, is_multi_label
from workloads.tensors import create_pixel_transform, list_tensors, map_tensors, split_batches
from workloads.weights import load_weights
from workloads.workload import build_model

log = logging.getLogger("fedcams")

_BATCH_SIZE = 64
_TABLE_BATCH_SIZE = 4096
_MAX_NEW_TOKENS = 128
_MODEL_LIBRARIES = ("workloads.models.", "torchvision.models.")
_PROJECT_PACKAGES = (
    *("client_app", "compression", "conf", "fedcams", "server_app"),
    *("storage", "strategies", "transport", "workloads"),
)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Predictions:
    """One entry for each example, in order."""

    files: list[str | None]
    rows: list[int | None]
    labels: list[Any] | None
    """The most probable class, or a list of classes for multi-label data. None in regression.
    With `data=text`: the generated text, or a list with each word's tag."""
    values: np.ndarray
    """Each class's probability or, in regression, the outputs in the label's units. With
    `data=text` it has no columns."""


class TrainedModel:
    """A run's model with its preprocessing. `load_model` creates it.

    Attributes:
        module: The `torch.nn.Module`, in evaluation mode.
        classes: The class names in the order of the outputs, or None for regression.
        description: The run's `Description`.
        max_new_tokens: The most tokens that a language model generates for one prompt.

    Example:
        result = fedcams.load_model("runs/RUN").predict("new.csv")
        result.labels, result.values
    """

    def __init__(
        self, module: nn.Module, task: Task, data: Mapping[str, Any], device: torch.device
    ) -> None:
        self.module = module.to(device).eval()
        self.description = task.description
        self.classes = task.description.classes
        self.max_new_tokens = _MAX_NEW_TOKENS
        self._task, self._data_settings, self._device = task, data, device

    def predict(self, inputs: Any, **read_options: Any) -> Predictions:
        """Return each example's `labels` and `values`, with its origin in `files` and `rows`.

        `values` holds class probabilities or, in regression, outputs in the label's units.

        Args:
            inputs: A file or directory, a list of them, or a batch as the model takes it.
            **read_options: `sheet_name`, and `encoding`, `decimal` or `quoting` if not the run's.

        Raises:
            DataError: A file is missing, can't be read, or lacks a column of the run.
        """
        if isinstance(inputs, np.ndarray | Tensor):
            batches = split_batches(torch.as_tensor(inputs), _BATCH_SIZE)
        elif isinstance(inputs, Mapping) or (isinstance(inputs, tuple) and list_tensors(inputs)):
            batches = split_batches(inputs, _BATCH_SIZE)
        else:
            files = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
            return _join_predictions(list(self.iterate_predictions(files, **read_options)))
        return _join_predictions([self._predict(batch, None, None) for batch in batches])

    def predict_texts(self, texts: Sequence[str]) -> Predictions:
        """Like `predict`, for strings. Raises `ValueError` unless the run trained on texts."""
        texts = [texts] if isinstance(texts, str) else texts
        if is_tokenized(self.description):
            labels = [self._text_predictor.predict_prompt(t, self.max_new_tokens) for t in texts]
            return _join_predictions([_wrap_label(label, None, None) for label in labels])
        if self.description.preprocessing.get("kind") != "text":
            raise ValueError("this model was not trained on texts")
        return _join_predictions(list(self._predict_texts(texts, None, None)))

    def iterate_predictions(
        self, files: Iterable[PathLike], **read_options: Any
    ) -> Iterator[Predictions]:
        """Like `predict` on files, one batch at a time."""
        paths = list(map(Path, files))
        if missing := [path for path in paths if not path.exists()]:
            raise DataError(f"{missing[0]} does not exist")
        kind = self.description.preprocessing.get("kind")
        if kind == "image":
            yield from self._predict_images(paths)
        elif is_tokenized(self.description):
            yield from self._predict_prompts(paths, self._create_read_options(**read_options))
        elif kind in ("table", "text"):
            predict_file = self._predict_table if kind == "table" else self._predict_text_file
            options = self._create_read_options(**read_options)
            for path in paths:
                yield from predict_file(path, options)
        else:
            raise DataError(
                "a custom Dataset preprocessed this run's inputs, so files can't be read: pass "
                "tensors to fedcams.load_model(RUN).predict"
            )

    def _predict_images(self, paths: list[Path]) -> Iterator[Predictions]:
        from workloads.data.decoding import read_pixels
        from workloads.data.image_layout import is_image, iterate_files
        from workloads.data.images import decode_batches

        files: list[str] = []
        for path in paths:
            images = (
                [f for f, _ in iterate_files(path) if is_image(f)] if path.is_dir() else [str(path)]
            )
            if not images:
                raise DataError(f"{path} holds no image")
            files += images
        shape = self.description.input_shape
        prepare = create_pixel_transform(self.description, torch.device("cpu"), augment=False)

        def decode(index: int) -> np.ndarray:
            return read_pixels(files[index], files[index], shape, self.description)

        indices = torch.arange(len(files))
        batches = decode_batches(decode, indices, _BATCH_SIZE)
        for batch, part in zip(batches, indices.split(_BATCH_SIZE), strict=True):
            yield self._predict(prepare(batch, None), [files[index] for index in part], None)

    def _create_read_options(
        self,
        encoding: str | None = None,
        decimal: Decimal | None = None,
        quoting: bool | None = None,
        sheet_name: str | None = None,
    ) -> ReadOptions:
        if decimal not in (None, *get_args(Decimal)):
            raise ValueError(f"decimal={decimal!r} must be 'point' or 'comma'")
        return ReadOptions(
            encoding=encoding or self._data_settings.get("encoding", "utf-8"),
            decimal=decimal,
            quoting=self._data_settings.get("quoting") if quoting is None else quoting,
            sheet_name=sheet_name,
            run_decimal=self._data_settings.get("decimal"),
            option_template="--{} {}",
        )

    def _predict_table(self, path: Path, options: ReadOptions) -> Iterator[Predictions]:
        from workloads.data.table.prediction import read_features

        features, rows = read_features(path, self.description, options)
        for indices in torch.arange(len(rows)).split(_TABLE_BATCH_SIZE):
            batch_rows = rows[indices.numpy()].tolist()
            yield self._predict(features(indices), [str(path)] * len(indices), batch_rows)

    def _predict_text_file(self, path: Path, options: ReadOptions) -> Iterator[Predictions]:
        from workloads.data.hf import read_texts

        texts, rows = read_texts(path, self.description, options)
        if empty_rows := [row for row, text in zip(rows, texts, strict=True) if not text.strip()]:
            shown_rows = format_list(empty_rows, 5)
            log.warning("%s: %d row(s) have an empty text: %s", path, len(empty_rows), shown_rows)
        return self._predict_texts(texts, str(path), rows)

    def _predict_prompts(self, paths: list[Path], options: ReadOptions) -> Iterator[Predictions]:
        from workloads.data.corpus.records import RecordReader

        reader = RecordReader(encoding=options.encoding, input_field=self._data_settings["input"])
        for path in paths:
            for row, label in self._text_predictor.predict_file(path, reader, self.max_new_tokens):
                yield _wrap_label(label, str(path), row)

    @cached_property
    def _text_predictor(self) -> Any:
        from workloads.generation import TextPredictor

        tokenizer_name = self._data_settings["tokenizer"]
        return TextPredictor(self.module, self._task, tokenizer_name, self._device)

    @cached_property
    def _tokenizer(self) -> Any:
        from workloads.data.text import Tokenizer
        from workloads.hub import get_pinned_revision

        name = self._data_settings["tokenizer"]
        return Tokenizer(name, self.description, get_pinned_revision(self.description, name))

    def _predict_texts(
        self, texts: Sequence[str], file: str | None, rows: list[int] | None
    ) -> Iterator[Predictions]:
        for start in range(0, len(texts), _BATCH_SIZE):
            part = list(texts[start : start + _BATCH_SIZE])
            batch_rows = rows and rows[start : start + _BATCH_SIZE]
            yield self._predict(self._tokenizer(part), [file] * len(part), batch_rows)

    @torch.no_grad()
    def _predict(
        self, inputs: Tree, files: Sequence[Any] | None, rows: Sequence[Any] | None
    ) -> Predictions:
        inputs = map_tensors(lambda tensor: move_input(tensor, self._device), inputs)
        self._task.resolve_class_axis(self.module, inputs)
        outputs = get_main_output(self._task.forward(self.module, inputs)).cpu()
        labels = None
        if self.classes is None:
            values = self.description.to_label_units(outputs.reshape(len(outputs), -1))
        elif is_multi_label(self.description):
            values = outputs.sigmoid()
            labels = [list(compress(self.classes, row)) for row in (values > 0.5).tolist()]
        else:
            values = self._task.logits(outputs)[:, : len(self.classes)].softmax(dim=1)
            labels = np.array(self.classes, object)[values.argmax(dim=1).numpy()].tolist()
        nulls = [None] * len(values)
        return Predictions(list(files or nulls), list(rows or nulls), labels, values.numpy())


def _wrap_label(label: str | list[str], file: str | None, row: int | None) -> Predictions:
    return Predictions([file], [row], [label], np.empty((1, 0), np.float32))


def _join_predictions(parts: list[Predictions]) -> Predictions:
    if not parts:
        raise DataError("there is nothing to predict")
    labels = [label for part in parts for label in part.labels or ()]
    return Predictions(
        files=[file for part in parts for file in part.files],
        rows=[row for part in parts for row in part.rows],
        labels=None if parts[0].labels is None else labels,
        values=np.concatenate([part.values for part in parts]),
    )


def load_model(
    run: PathLike,
    *,
    device: str = "auto",
    trust_code: bool = False,
    model: Model | None = None,
    task: TaskLike | None = None,
) -> TrainedModel:
    """Return the model of a run. This calls the code that its config.yaml names.

    Args:
        run: The run directory. While the run trains, its newest checkpoint is used.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        trust_code: Allow any function. Otherwise it must be a module class, a built-in or
            torchvision model, or code outside the standard library and the installed packages.
        model, task: The objects, if the run got them from `run_simulation`.

    Raises:
        ValueError: `run` holds no model, is damaged, or names code that needs `trust_code`.

    Example:
        fedcams.load_model("runs/RUN").predict("new.csv").labels
    """
    directory = Path(run)
    settings = load_stored_settings(directory)
    if settings.local.personalized_parameters:
        raise SettingsError(
            f"{directory} is personalized, so each site has a model: in {directory / 'sites'} "
            "after a simulation, and in the node's state directory after a deployment"
        )
    try:
        description = msgspec.json.decode(
            (directory / "description.json").read_bytes(), type=Description
        )
    except msgspec.DecodeError as error:
        raise SettingsError(f"{directory / 'description.json'} is damaged: {error}") from error
    targets = {}
    for group, value in (("model", model), ("task", task)):
        if value is not None:
            if not (name := getattr(settings, group)["_target_"]).startswith(OBJECT_PREFIX):
                raise SettingsError(f"{group}= is not needed: this run builds it with {name}")
            OBJECT_TARGETS[name] = targets[name] = create_target(group, value)
    return _build_trained_model(directory, settings, description, device, trust_code)


def _build_trained_model(
    directory: Path, settings: Settings, description: Description, device: str, trust_code: bool
) -> TrainedModel:
    model, data = dict(settings.model), dict(settings.data)
    model.pop("weights", None)
    is_saved = is_model_file_current(directory)
    # The exported copy needs neither the Hub nor peft.
    is_exported = (
        is_saved
        and model["_target_"] == "workloads.models.hf.hf"
        and (directory / "huggingface").is_dir()
    )
    if is_exported:
        if data.get("tokenizer") == model["pretrained"]:
            data["tokenizer"] = str(directory / "huggingface")
        model |= {"pretrained": str(directory / "huggingface"), "lora_rank": None}
    # A named loss or metric doesn't affect a prediction, but a custom Task's `forward` does.
    has_custom_task = settings.task["_target_"] not in (
        "workloads.task.Task",
        "workloads.task.own_task",
    )
    if not trust_code:
        _require_model_code({"model": model} | ({"task": settings.task} if has_custom_task else {}))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        module = build_model(lambda group, **context: build(group, model, **context), description)
    if not is_saved:
        round = load_checkpoint_weights(module, directory)
        log.warning("The run has not ended, so this is its model of round %d", round)
    elif not is_exported:
        load_weights(module, directory)
    task = Task(description=description)
    if has_custom_task:
        task = build("task", settings.task, description=description)
    return TrainedModel(module, task, data, choose_device(device))


def _require_model_code(components: Mapping[str, Any]) -> None:
    libraries = [sysconfig.get_path("stdlib"), *(p for p in sys.path if p.endswith("-packages"))]
    for key, name in flatten(components).items():
        if not key.endswith("._target_") or name.startswith(OBJECT_PREFIX):
            continue
        target = resolve(key.removesuffix("._target_"), name)
        module = inspect.getmodule(target)
        file = getattr(module, "__file__", None)
        if (
            (isinstance(target, type) and issubclass(target, nn.Module))
            or (module is not None and f"{module.__name__}.".startswith(_MODEL_LIBRARIES))
            or (
                file is not None
                and module.__name__.partition(".")[0] not in _PROJECT_PACKAGES  # type: ignore[union-attr]
                and not any(Path(file).is_relative_to(library) for library in libraries)
            )
        ):
            continue
        raise SettingsError(
            f"this run's config.yaml would call {name}. If you trust where the directory came "
            "from, pass --trust-code, or trust_code=True in Python"
        )
