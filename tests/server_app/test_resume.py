import errno
import os
import random
import re
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import safetensors.torch

from conf.schema import SettingsError
from fedcams.cli import main
from server_app.run_directory import RunDirectory
from storage import tensor_file
from storage.tensor_file import DamagedFileError, NewerFormatError
from tests import zoo

STATEFUL = ("strategy=scaffold", "compression=twoway", *zoo.model("Normed"))
SMALL = ("clients.total=4", "clients.per_round=2", "local.batch_size=200", "rounds=5")


def assert_same_run(run, expected):
    assert run.has_same_model(expected)
    assert run.untimed_metrics == expected.untimed_metrics


@pytest.fixture
def crash_images(tmp_path, monkeypatch):
    """Copies of a run directory as SIGKILL would leave it, before each write to the disk."""

    def record_crashes(directory, run, is_selected=lambda number: True):
        images, lock, call_count = [], threading.RLock(), [0]

        def copy_directory(label):
            call_count[0] += 1
            if is_selected(call_count[0]) and (directory / "config.yaml").exists():
                name = f"crash-{call_count[0]}-{label}"
                subprocess.run(["cp", "-r", directory, tmp_path / name], check=True)
                images.append(name)

        def wrap_call(label, function):
            def call(*args, **kwargs):
                with lock:
                    copy_directory(label)
                    return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, wrap_call(name, getattr(os, name)))
            save = wrap_call("save", safetensors.torch.save_file)
            patch.setattr(safetensors.torch, "save_file", save)
            return run(), images

    return record_crashes


def test_a_crash_at_each_step_of_a_checkpoint_or_a_commit_loses_nothing(
    simulate, crash_images, tmp_path
):
    settings = (*STATEFUL, *SMALL, "clients.total=2", "rounds=4")
    expected, images = crash_images(tmp_path / "whole", lambda: simulate(*settings, name="whole"))
    assert len(images) > 60
    for image in images:
        assert_same_run(simulate(*settings, name=image, resume=True), expected)


@pytest.mark.parametrize(("strategy", "codec"), zoo.COMBINATIONS)
def test_every_strategy_and_codec_resumes_bit_for_bit(
    simulate, crash_images, tmp_path, strategy, codec
):
    settings = (f"strategy={strategy}", f"compression={codec}", *zoo.model("Normed"), *SMALL)
    call_index = random.Random(strategy + codec).randrange(35, 55)
    expected, (image,) = crash_images(
        tmp_path / "whole", lambda: simulate(*settings, name="whole"), lambda n: n == call_index
    )
    assert not (tmp_path / image / "model.safetensors").exists()
    assert_same_run(simulate(*settings, name=image, resume=True), expected)


def test_gpt_resumes_with_its_moments_warm_up_and_position_in_the_text(
    simulate, crash_images, tmp_path
):
    (text_path := tmp_path / "text.txt").write_text(" ".join(map(str, range(0, 900, 7))))
    settings = (
        *("data=text", f"data.path={text_path}", "data.max_length=8", "compression=twoway"),
        *("model=gpt", "model.width=32", "model.depth=1", "strategy=diloco", "local.steps=2"),
        *("local.batch_size=4", "local.warmup_steps=9", "clients.total=2", "clients.per_round=2"),
        "rounds=7",
    )
    expected, images = crash_images(
        tmp_path / "whole", lambda: simulate(*settings, name="whole"), lambda n: n in (65, 85)
    )
    assert len(images) == 2
    for image in images:
        assert 0 < len((tmp_path / image / "metrics.jsonl").read_text().splitlines()) < 7
        assert_same_run(simulate(*settings, name=image, resume=True), expected)


def test_three_rounds_and_three_more_are_six_rounds(simulate, tmp_path):
    run = simulate(*STATEFUL)
    moved = shutil.move(run.directory, tmp_path / "moved here")
    assert main(["resume", str(moved), "rounds=6"]) == 0
    assert_same_run(type(run)(moved), simulate(*STATEFUL, "rounds=6"))


def test_a_torn_last_line_of_metrics_is_cut_off(simulate):
    run = simulate(name="run")
    with (run.directory / "metrics.jsonl").open("a") as file:
        file.write('{"round": 4, "cli')
    assert_same_run(simulate("rounds=5", name="run", resume=True), simulate("rounds=5"))


@pytest.mark.parametrize("change", ["seed=1", "local.epochs=2", "strategy=fedavg", "rounds=2"])
def test_a_change_of_meaning_is_refused(simulate, change, capsys):
    run = simulate()
    before = (run.directory / "config.yaml").read_bytes(), run.metrics
    assert main(["resume", str(run.directory), "rounds=9", change]) == 1
    assert change.partition("=")[0] in capsys.readouterr().err
    assert ((run.directory / "config.yaml").read_bytes(), run.metrics) == before


def load_newest(run):
    return max((run.directory / "checkpoints").glob("round-*"))


def test_a_damaged_checkpoint_falls_back_with_matching_client_state(simulate, caplog):
    settings = (*STATEFUL, "clients.per_round=6")
    run = simulate(*settings, "rounds=5", name="run")
    load_newest(run).write_bytes(load_newest(run).read_bytes()[:-9] + b"bit rot!!")
    resumed = simulate(*settings, "rounds=7", name="run", resume=True)
    assert "checksum is wrong. Going back to round 4" in caplog.text
    assert "starts clean" not in caplog.text
    assert_same_run(resumed, simulate(*settings, "rounds=7"))


def test_a_run_with_no_whole_checkpoint_is_not_started_again(simulate):
    run = simulate(name="run")
    for path in (run.directory / "checkpoints").glob("round-*"):
        path.write_bytes(b"")
    with pytest.raises(DamagedFileError, match="no checkpoint is whole"):
        simulate(name="run", resume=True)
    shutil.rmtree(run.directory / "checkpoints")
    with pytest.raises(SettingsError, match="no checkpoint"):
        simulate(name="run", resume=True)
    assert len(run.metrics) == 3


def test_a_later_format_is_refused_by_name(simulate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensor_file, "FORMAT", tensor_file.FORMAT + 1)
        simulate(name="run")
    with pytest.raises(NewerFormatError, match="has format 4, and this release reads up to 3"):
        simulate("rounds=4", name="run", resume=True)


def test_a_client_whose_state_is_gone_starts_clean_and_it_is_said(simulate, caplog):
    run = simulate(*STATEFUL, "clients.per_round=6", name="run")
    shutil.rmtree(run.directory / "clients" / "2")
    resumed = simulate(*STATEFUL, "clients.per_round=6", "rounds=5", name="run", resume=True)
    assert caplog.text.count("Client 2 has lost its stored state, and starts clean") == 1
    assert resumed.metrics[-1]["clients"] == 6


def test_a_client_with_the_wrong_model_is_repaired(simulate, caplog):
    settings = (*STATEFUL, "clients.per_round=6")
    run = simulate(*settings, name="run")
    for path in (run.directory / "clients" / "2").iterdir():
        state, _ = tensor_file.read_tensors(path)
        held = {name: t + 1 for name, t in state.items() if name.startswith("held/")}
        tensor_file.write_tensors(path, state | held)
    resumed = simulate(*settings, "rounds=5", name="run", resume=True)
    assert caplog.text.count("Client 2 could not rebuild the published model") == 1
    assert resumed.has_same_model(simulate(*settings, "rounds=5"))


def test_old_checkpoints_and_client_states_are_removed(simulate):
    run = simulate(*STATEFUL, *SMALL, "clients.per_round=4", "rounds=12")
    assert len(list((run.directory / "checkpoints").glob("round-*"))) == 2
    assert max(len(list(client.iterdir())) for client in (run.directory / "clients").iterdir()) <= 4


def test_two_processes_cant_share_a_run_directory(simulate):
    run = simulate(name="run")
    with (
        RunDirectory(run.directory).lock(),
        pytest.raises(OSError, match="another process is running"),
    ):
        simulate("rounds=4", name="run", resume=True)


def test_an_unwritable_directory_is_named(simulate, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"can't write .*file/run"):
        simulate(name="file/run")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("strategy", ["fedams", "fedcams"])
def test_a_full_disk_is_named_and_the_run_resumes_once_there_is_room(
    simulate, small_disk, strategy
):
    simulate(f"strategy={strategy}", name="disk/run")
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 40_000))
    with pytest.raises((OSError, RuntimeError), match=os.strerror(errno.ENOSPC)):
        simulate(f"strategy={strategy}", "rounds=6", name="disk/run", resume=True)
    (small_disk / "ballast").unlink()
    resumed = simulate(f"strategy={strategy}", "rounds=6", name="disk/run", resume=True)
    assert_same_run(resumed, simulate(f"strategy={strategy}", "rounds=6"))


def test_a_client_that_runs_out_of_memory_once_runs_again(simulate, tmp_path, caplog):
    model = (*zoo.model("FailsOnce"), f"+model.marker={tmp_path}/marker", "+model.how=memory")
    expected = simulate(*model)
    (tmp_path / "marker").touch()
    assert simulate(*model).has_same_model(expected)
    assert "its clients run again" in caplog.text


def test_a_client_that_always_runs_out_of_memory_stops_the_run(simulate, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)failed 3 times.*memory"):
        simulate(*zoo.model("Greedy"), name="run")
    assert RunDirectory(tmp_path / "run").checkpoints.load_newest().snapshot.round == 0


@pytest.mark.parametrize("stored", ["fedcams", "scaffold-twoway"])
def test_a_run_directory_of_format_1_opens_and_continues(stored, tmp_path, read_run, capsys):
    run = read_run(
        Path(shutil.copytree(Path(__file__).parent / "format1" / stored, tmp_path / "run"))
    )
    before = run.metrics
    assert main(["resume", str(run.directory), "rounds=5"]) == 0
    assert run.metrics[:3] == before and [line["clients"] for line in run.metrics[3:]] == [2, 2]
    assert run.metrics[-1]["test_loss"] < before[-1]["test_loss"]
    assert "Client" not in capsys.readouterr().err  # None lost its state or needed a repair.


def test_a_twoway_run_of_format_1_continues_after_its_sites_evaluated(tmp_path, read_run):
    """Before the last round, the sites evaluate the newest model on format 1's grid."""
    directory = shutil.copytree(Path(__file__).parent / "format1/twoway-sites", tmp_path / "run")
    max(directory.glob("checkpoints/round-*")).unlink()
    assert main(["resume", str(directory), "rounds=8"]) == 0
    rows = read_run(directory).metrics
    assert [row["clients"] for row in rows] == [2] * 8
    assert rows[-1]["test_loss"] < rows[2]["test_loss"]


def test_a_stored_config_that_lacks_a_key_names_the_file_and_the_key(simulate, capsys):
    config = simulate().directory / "config.yaml"
    config.write_text(config.read_text().replace("  grace: 60.0\n", ""))
    assert main(["resume", str(config.parent)]) == 1
    assert re.search(r"config.yaml lacks a setting.*'grace'", capsys.readouterr().err)
