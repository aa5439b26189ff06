"""A deployment that release 7ecaa96 stored keeps that release's reading of numbers and rows.

format1/notations holds the run and the state of its one site after round 1. `expected.safetensors`
has that release's predictions after round 1 and its weights after round 2.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedcams
from client_app.handler import RequestHandler
from client_app.site import LocalSite
from conf.stored import load_stored_settings
from server_app.deployment import deploy
from workloads.data.table.source import Tables
from workloads.source import DataError

FIXTURE = Path(__file__).parent / "format1/notations"


def write_table(path, *, has_irregular_rows):
    """Thousands separators, feet and inches, and percentages with and without their sign."""
    lines = ["operation\tlabel\tgrams\theight\trate"]
    for row in range(60):
        grams = f"{500 + row * 397 % 4000:,}".replace(",", ".")
        cells = ["Partial", "ab"[row % 2], grams, f"{5 + row % 2}'{row % 12}", f"{row}%"]
        cells[4] = cells[4] if row % 3 else str(row)
        if has_irregular_rows and row >= 54:
            cells[0] = "Total"
        lines.append("\t".join(cells[:3] if has_irregular_rows and row % 10 == 5 else cells))
    path.write_text("\n".join(lines) + "\n")
    return path


class SingleSiteTransport:
    def __init__(self, site):
        self._handler, self._responses, self._call_count = RequestHandler(site), {}, 0

    def list_nodes(self):
        return [0]

    def send_requests(self, requests):
        calls = [str(self._call_count + index) for index in range(len(requests))]
        self._call_count += len(requests)
        for call, (_, frame) in zip(calls, requests, strict=True):
            self._responses[call] = bytes(self._handler.handle_request(bytes(frame)))
        return calls

    def poll_responses(self, calls):
        return [(call, self._responses.pop(call)) for call in calls]


@pytest.fixture
def expected():
    return load_file(FIXTURE / "expected.safetensors")


def test_predictions_are_those_of_the_release(tmp_path, expected):
    path = write_table(tmp_path / "new.tsv", has_irregular_rows=False)
    actual = fedcams.load_model(FIXTURE / "run").predict(path).values
    torch.testing.assert_close(torch.tensor(actual), expected["predictions"])


def test_a_site_resumes_with_a_table_that_a_new_run_refuses(tmp_path, expected):
    directory = shutil.copytree(FIXTURE, tmp_path / "copy")
    path = write_table(tmp_path / "a.tsv", has_irregular_rows=True)
    site = LocalSite("a", directory / "state", ["threads=1", f"data.path={path}"])
    settings = load_stored_settings(directory / "run", ["rounds=2"])
    with pytest.raises(DataError, match="may have three decimals"):
        Tables(path=str(path)).survey()
    deploy(settings, lambda: SingleSiteTransport(site), resume=True)
    del expected["predictions"]
    torch.testing.assert_close(load_file(directory / "run/model.safetensors"), expected)


def test_a_warm_start_does_not_change_the_meaning_of_a_height(tmp_path, simulate):
    rows = [f"Partial,{'ab'[row % 2]},{row % 7},5'{row * 7 % 12},{row % 9}" for row in range(60)]
    (path := tmp_path / "t.csv").write_text("\n".join(["operation,label,grams,height,rate", *rows]))
    with pytest.raises(DataError, match="read 5'11 in 'height' as 511"):
        simulate(
            "data=csv", f"data.path={path}", "model.hidden=[4]", f"model.weights={FIXTURE}/run"
        )
