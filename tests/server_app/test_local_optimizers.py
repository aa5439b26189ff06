"""Whole runs with a `local.optimizer` other than SGD."""

import re

import pytest
import torch
from msgspec.structs import force_setattr
from safetensors.torch import load_file

from client_app.training.trainer import Trainer
from conf.schema import SettingsError
from strategies.round.client import ClientProtocol
from strategies.round.wire import Trained

ADAMW = ("local.optimizer=adamw", "local.steps=2", "clients.total=2", "clients.per_round=2")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(
            (f"strategy={name} local.optimizer=adamw", f"{name} can't run with local.optimizer=")
            for name in ("fedcm", "scaffold", "feddyn", "fednova")
        ),
        ("strategy=fedcm local.warmup_steps=5", "can't run with local.warmup_steps=5"),
        ("local.optimizer=adam", "neither sgd, adamw nor an import name"),
        ("local.optimizer=torch.nn.Linear", "not a subclass of torch.optim.Optimizer"),
        ("local.optimizer=torch.optim.LBFGS", "closure"),
        ("local.optimizer=torch.optim.Muon", "2D parameters"),
        ("local.optimizer=adamw local.momentum=0.9", "'momentum'"),
        ("local.optimizer=adamw +local.optimizer_arguments.betas=[2,0.9]", "beta"),
        ("local.optimizer=adamw +local.optimizer_arguments.epsilon=0.1", "'epsilon'"),
        ("local.gradient_checkpointing=true", "Sequential has no method"),
    ],
)
def test_settings_that_cannot_train_are_refused_before_anything_is_written(
    simulate, tmp_path, overrides, message
):
    with pytest.raises(SettingsError, match=re.escape(message)):
        simulate(*overrides.split())
    assert not list(tmp_path.iterdir())


def test_moments_stay_at_the_client_and_advance_only_with_an_accepted_reply(simulate, monkeypatch):
    jobs, train_clients, build_replies = [], Trainer.train_clients, ClientProtocol.build_replies

    def record_job(job):
        jobs.append(job)
        return job

    def corrupt_replies(self, pending_replies):
        replies = build_replies(self, pending_replies)
        for pending, reply in zip(pending_replies, replies, strict=True):
            assert isinstance(reply, Trained)
            if (pending.request.round, pending.request.client) == (2, 1):
                force_setattr(reply, "lr_sum", 1.5 * reply.lr_sum)  # More than local.steps.
        return replies

    monkeypatch.setattr(Trainer, "train_clients", lambda s, j: train_clients(s, map(record_job, j)))
    monkeypatch.setattr(ClientProtocol, "build_replies", corrupt_replies)
    run = simulate(*ADAMW, "rounds=4")
    assert "claims 3 steps" in run.metrics[1]["dropped"]["1"]
    step_counts = [int(job.optimizer_state.get("0/step", 0)) for job in jobs]
    assert (step_counts[::2], step_counts[1::2]) == ([0, 2, 4, 6], [0, 2, 2, 4])
    model_bytes = sum(tensor.nbytes for tensor in run.model.values())
    assert all(row["bytes_up"] < 2.01 * model_bytes for row in run.metrics)
    for path in (run.directory / "checkpoints").glob("round-*"):
        assert not any("exp_avg" in key for key in load_file(path))


def test_a_baseline_has_moments_of_its_own(simulate):
    """One client's federation is its baseline, unless the two share or lose their moments."""
    single = (*ADAMW, "clients.total=1", "clients.per_round=1", "strategy=diloco")
    run = simulate(*single, "local.warmup_steps=3", "eval.local_baselines=true")
    path = max(run.directory.glob("**/0/*.safetensors"))
    state = load_file(path)
    torch.testing.assert_close(
        state["site/baseline/local_optimizer/0/exp_avg"], state["site/optimizer/0/exp_avg"]
    )
    assert state["site/baseline/local_optimizer/0/step"] == state["site/optimizer/0/step"] == 6
