"""A model that a plain PyTorch loop trains gets the same weights, or is refused in one line."""

import json

import pytest
import safetensors.torch
import torch
from torch.nn import functional as F
from torch.utils.data import default_collate

import fedcams
from conf.compose import compose
from conf.typed import create_builder
from tests.workloads import model_styles as styles
from workloads.source import DataError
from workloads.tensors import get_structure
from workloads.workload import build_model, pin_model, resolve_output_count

MODULE = styles.__name__
LR, STEP_COUNT = 0.1, 2


def select_data(style):
    """`style` is `STYLE`, `STYLE/COLLATOR` or a `_target_` in `model_styles`."""
    if hasattr(styles, style):
        return ["data=custom", f"data._target_={MODULE}.{style}"]
    pairs = zip(("style", "collate"), style.split("/"), strict=False)
    return ["data=custom", f"data._target_={MODULE}.Items", *(f"+data.{k}={v}" for k, v in pairs)]


def select_loss(loss):
    name = loss and (loss if "." in loss else f"{MODULE}.{loss}")
    return ["task=custom", f"task.loss={name}"] if loss else []


@pytest.fixture
def train(simulate):
    def run(style, model, *overrides):
        return simulate(
            *select_data(style),
            *("model=custom", f"model._target_={MODULE}.{model}", "partition=iid"),
            *("strategy=fedavg", "clients.total=1", "clients.per_round=1", "rounds=1"),
            *(f"local.lr={LR}", f"local.epochs={STEP_COUNT}", *overrides),
        )

    return run


def apply_loss(function):
    return lambda model, *batch: function(model(*batch[:-1]), batch[-1])


cross_entropy = apply_loss(F.cross_entropy)
mse = apply_loss(lambda outputs, y: F.mse_loss(outputs.view_as(y), y))
bce = apply_loss(lambda logits, y: F.binary_cross_entropy_with_logits(logits, y.float()))
token_loss = apply_loss(lambda logits, y: F.cross_entropy(logits.flatten(0, 1), y.flatten()))
channel_mask_loss = apply_loss(lambda logits, y: F.cross_entropy(logits, y[:, 0]))
nll = apply_loss(lambda outputs, y: F.nll_loss(outputs[0], y))
siamese_loss = apply_loss(lambda p, y: F.binary_cross_entropy(p[:, 0], y.float()))


def compute_translation_loss(model, batch):
    return token_loss(model, batch["source"], batch["prefix"], batch["labels"])


# The data, the model and its arguments in a plain loop, `task.loss`, and the loop's loss.
# Without the last, the loop calls `task.loss` on all outputs.
CASES = [
    ("multi_label", "Linear", [4], None, bce),
    ("multi_label", "Linear", [4], "torch.nn.BCEWithLogitsLoss", bce),
    ("text_labels/offsets", "BagOfWords", [4], None, bce),
    ("binary_tags", "Tagger", [2], None, token_loss),
    ("vocabulary", "Tagger", [50_257], None, token_loss),
    ("binary_mask", "SqueezedSegmenter", [], None, bce),
    ("float_mask", "Segmenter", [1], None, mse),
    ("float_mask", "Segmenter", [1], "torch.nn.BCEWithLogitsLoss", bce),
    ("float_mask", "Linear", [16, 48], None, mse),
    ("forecast", "Forecaster", [2], None, mse),
    ("upscaled", "SuperResolution", [1], None, mse),
    ("tokens", "create_lazy_classifier", [3], None, cross_entropy),
    ("vector", "WithExtraState", [3], None, cross_entropy),
    ("vector", "WithSparseBuffer", [3], None, cross_entropy),
    ("reconstruction", "Vae", [], "compute_vae_loss", None),
    ("reconstruction", "PenalizedAutoencoder", [], "compute_penalized_loss", None),
    ("one_hot", "Linear", [3], "torch.nn.CrossEntropyLoss", cross_entropy),
    ("siamese", "Siamese", [], "torch.nn.BCELoss", siamese_loss),
    ("input_pair", "Siamese", [], "torch.nn.BCELoss", lambda m, x, y: siamese_loss(m, *x, y)),
    ("target_pair", "TwoHeads", [], "compute_two_head_loss", None),
    ("target_dict", "TwoHeads", [], "compute_two_head_loss", None),
    ("vector", "WithAuxiliaryHead", [3], "compute_auxiliary_loss", None),
    ("mask", "AuxiliarySegmenter", [3], "compute_segmentation_loss", None),
    ("sequence/packed", "Recurrent", [3], "torch.nn.NLLLoss", nll),
    ("sequence/lengths", "Recurrent", [3], None, nll),
    ("text/offsets", "BagOfWords", [3], None, cross_entropy),
    ("next_token/time_major", "TimeMajorTransformer", [9], None, token_loss),
    ("translation", "Translator", [9], None, compute_translation_loss),
    ("image", "SpatialTransformer", [3], None, cross_entropy),
    ("channel_mask", "Segmenter", [3], None, channel_mask_loss),
    ("sequence/graphs", "GraphClassifier", [3], None, cross_entropy),
    ("survival", "create_risk_score", [], "compute_cox_loss", None),
    ("vector", "create_growing_cache", [3], None, cross_entropy),
    ("vector", "WithComplexBuffer", [3], None, cross_entropy),
    ("vector", "create_parametrized", [3], None, cross_entropy),
    ("create_concatenated_subsets", "Linear", [3], None, cross_entropy),
]


@pytest.mark.parametrize(
    "style, model_name, arguments, loss, compute_loss", CASES, ids=[f"{c[0]}-{c[1]}" for c in CASES]
)
def test_weights_and_test_loss_are_those_of_a_plain_loop(
    train, style, model_name, arguments, loss, compute_loss
):
    run = train(style, model_name, *select_loss(loss))
    dataset = styles.Items(True, *("vector" if hasattr(styles, style) else style).split("/"))
    batch = getattr(dataset, "collate_fn", default_collate)(dataset.items)
    batch = [batch] if isinstance(batch, dict) else batch
    compute_loss = compute_loss or apply_loss(getattr(styles, loss))
    torch.manual_seed(0)
    model = getattr(styles, model_name)(*arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(model, *batch).backward()
        optimizer.step()
    state = model.state_dict()
    expected = {k: v for k, v in state.items() if torch.is_tensor(v) and not v.is_sparse}
    torch.testing.assert_close(run.model, expected)
    torch.testing.assert_close(fedcams.load_model(run.directory).module.state_dict(), state)
    expected_loss = compute_loss(model.eval(), *batch).item()
    assert run.metrics[-1]["test_loss"] == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize(
    "style, model, loss, message",
    [
        ("bytes", "Segmenter", None, r"fails on inputs uint8\[2, 3, 4, 4\] .*RuntimeError"),
        ("with_index", "Linear", None, r"AttributeError in tests.workloads.model_styles, line \d+"),
        ("with_path", "Linear", None, r"targets collate to \(str,\)"),
        ("landmarks", "Linear", None, r"landmarks: float64\[1, 3, 2\].*the key `label`"),
        ("unlabelled", "Vae", None, r"give \(input, input\)"),
        ("detection/lists", "Linear", None, "Detection models"),
        ("Stream", "Linear", None, "must have __len__ and __getitem__"),
        ("target_pair", "Linear", None, r"\[int64\[2\], float32\[2\]\].*task.loss"),
        ("vector", "TwoHeads", None, "no main output"),
        (
            "vector",
            "Vae",
            "compute_two_head_loss",
            "loss fails on the outputs .* main output alone",
        ),
        ("vector", "create_observed_model", None, "buffer 0.min_val changes its shape"),
        ("vector", "WithComplexParameter", None, "response is a complex parameter"),
        ("text/offsets", "create_lazy_classifier", None, "to initialise 2.weight"),
    ],
)
def test_what_cannot_train_is_refused_in_one_line(train, tmp_path, style, model, loss, message):
    with pytest.raises(ValueError, match=message) as error:
        train(style, model, *select_loss(loss))
    assert "\n" not in str(error.value)
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_a_buffer_that_grows_only_in_training_is_named(train):
    with pytest.raises((ValueError, RuntimeError), match=r"buffer positions .* persistent=False"):
        train("vector", "WithGrowingBuffer")


def test_evaluation_halves_its_batches_until_they_fit(train):
    actual, expected = (
        train("vector", model, "local.batch_size=4") for model in ("SmallBatchesOnly", "Linear")
    )
    assert actual.metrics[-1]["test_loss"] == pytest.approx(expected.metrics[-1]["test_loss"])


def test_a_last_batch_of_one_is_dropped_only_if_batch_statistics_need_more(train):
    overrides = ("vector", "BatchStatisticsOnly", "+data.item_count=101", "local.epochs=1")
    torch.manual_seed(0)
    initial_weight = styles.BatchStatisticsOnly(3)[1].weight
    assert not train(*overrides).model["1.weight"].allclose(initial_weight)
    with pytest.raises((ValueError, RuntimeError), match=r"local.batch_size=2"):
        train(*overrides, "local.batch_size=1")


def test_a_metric_that_needs_every_class_is_logged(train):
    run = train("vector", "Linear", "task=custom", f"task.metrics=[{MODULE}.count_present_classes]")
    assert run.metrics[-1]["test_count_present_classes"] == 3


def test_a_metric_gets_the_trees_of_all_batches_at_once(train):
    overrides = (*select_loss("compute_two_head_loss"), f"task.metrics=[{MODULE}.count_kinds]")
    run = train("target_dict", "TwoHeads", "+data.item_count=130", *overrides)
    assert run.metrics[-1]["test_count_kinds"] == 130


@pytest.mark.parametrize("wrapper, prefix", [("parallel", "_orig_mod."), ("compile", "module.")])
def test_wrapper_prefixes_are_removed_from_loaded_and_saved_keys(train, tmp_path, wrapper, prefix):
    state = {"weight": torch.ones(3, 6), "bias": torch.zeros(3)}
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file({prefix + key: value for key, value in state.items()}, path)
    overrides = (f"+model.wrapper={wrapper}", f"model.weights={path}", "local.lr=1e-9")
    run = train("vector", "create_wrapped_model", *overrides)
    torch.testing.assert_close(run.model, state)
    assert fedcams.load_model(run.directory).module(torch.ones(1, 6))[0].tolist() == pytest.approx(
        [6] * 3
    )


@pytest.mark.parametrize("wrapper", ["parallel", "compile"])
def test_a_wrapped_model_gets_a_dictionary_as_one_argument(train, wrapper):
    overrides = (f"+model.wrapper={wrapper}", "+model.takes_dictionary=true")
    actual = train("features_dict", "create_wrapped_model", *overrides)
    torch.testing.assert_close(actual.model, train("vector", "Linear").model)


def test_multi_label_predictions_name_each_label_above_one_half(train):
    run = train("multi_label", "Linear", "+data.names=[a,b,c,d]", "data.min_count=1")
    inputs, targets = default_collate(styles.Items(True, "multi_label").items)
    expected = F.linear(inputs, run.model["weight"], run.model["bias"]).sigmoid()
    predictions = fedcams.load_model(run.directory).predict(inputs)
    assert predictions.values == pytest.approx(expected.numpy(), abs=1e-6)
    assert predictions.labels == [["abcd"[i] for i in range(4) if p[i] > 0.5] for p in expected]
    accuracy = ((expected > 0.5) == targets).float().mean().item()
    assert run.metrics[-1]["test_accuracy"] == pytest.approx(accuracy)


def test_multi_label_names_are_withheld_if_rare_and_must_keep_their_order():
    counts = sum(target for _, target in styles.Items(True, "multi_label").items).tolist()

    def create(names):
        overrides = [
            *select_data("multi_label"),
            f"+data.names={names}",
            f"data.min_count={max(counts)}",
        ]
        return create_builder(
            compose([*overrides, "model=custom", f"model._target_={MODULE}.Linear"])
        )

    build = create("[a,b,c,d]")
    survey = json.loads(json.dumps(build("data").survey()))
    assert survey["classes"] == [
        n if counts[i] == max(counts) else None for i, n in enumerate("abcd")
    ]
    assert 0 < survey["classes"].count(None) < 4
    description = resolve_output_count(build, build("data").describe({"a": survey}))
    build("data").load(description, torch.device("cpu"))
    with pytest.raises(DataError, match="in order"):
        create("[d,c,b,a]")("data").load(description, torch.device("cpu"))


def test_packed_sequences_of_one_shape_and_other_lengths_differ_in_structure():
    first, second = (
        styles.COLLATORS["packed"]([torch.zeros(n, 1) for n in lengths], [0, 0, 0])
        for lengths in ((3, 3, 1), (3, 2, 2))
    )
    assert get_structure(first) != get_structure(second)


def test_a_factory_that_is_named_like_its_module_is_found():
    model = {"_target_": "torchvision.models.alexnet"}
    description = fedcams.Description(input_shape=(3, 64, 64), outputs=2, classes=("a", "b"))
    build = create_builder(compose(["model=custom", f"model._target_={model['_target_']}"]))
    with torch.device("meta"):
        module = build_model(build, pin_model(model, description, is_new_run=True))
    assert module.classifier[-1].out_features == 2
