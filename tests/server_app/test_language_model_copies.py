"""A LoRA model at a site and in a checkpoint, neither of which is the server's exported copy."""

import pytest
import torch

import fedcams
from conf.compose import compose
from server_app.deployment import deploy
from tests.server_app.test_sites import Network
from tests.workloads.hf_libraries import block_network  # noqa: F401
from tests.workloads.language_models import save_checkpoint, write_rows
from workloads.task import get_main_output

pytest.importorskip("peft")


def test_a_site_and_a_checkpoint_give_the_logits_of_the_saved_model(tmp_path):
    rows = [{"prompt": f"{'a' * n}:", "completion": "b" * (n % 4 + 1)} for n in range(30)]
    pretrained = f"model.pretrained={save_checkpoint(tmp_path / 'base', 'causal_lm')}"
    paths = [pretrained, f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    network = Network(tmp_path, lambda *_: 0, lambda *_: True, lambda _: paths)
    overrides = ["data=text", "model=hf", pretrained, "model.lora_rank=2", "clients.total=3"]
    overrides += ["rounds=1", "local.lr=0.05", "threads=1", f"output={tmp_path}/run"]
    deploy(compose(overrides), lambda: network)

    def compute_logits(directory):
        outputs = fedcams.load_model(directory).module(input_ids=torch.arange(4, 12)[None])
        return get_main_output(outputs)

    expected = compute_logits(tmp_path / "run")
    (site_model,) = tmp_path.glob("a/*/model.safetensors")
    assert compute_logits(site_model.parent).equal(expected)
    (tmp_path / "run/model.safetensors").unlink()
    torch.testing.assert_close(compute_logits(tmp_path / "run"), expected)
