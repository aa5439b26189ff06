"""The FedExP notebook, in a real kernel."""

import base64
import re

import nbclient
import nbformat

from fedcams.report import read_runs
from tests.processes import CHECKOUT


def test_the_notebook_ends_in_a_labelled_figure_and_a_latex_table(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=":")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(CHECKOUT / "examples/fedexp.ipynb", as_version=4)
    definition, *_, figure, table = (cell for cell in notebook.cells if cell.cell_type == "code")
    assert "class FedExP" in definition.source and len(definition.source.splitlines()) <= 30
    check = nbformat.v4.new_code_cell("print([t.get_text() for t in figure.legends[0].texts])")
    notebook.cells.append(check)
    nbclient.execute(notebook, cwd=tmp_path, startup_timeout=300)

    assert base64.b64decode(figure.outputs[-1].data["image/png"]).startswith(b"\x89PNG")
    assert check.outputs[0].text == "['FedExP (uncompressed)', 'FedCAMS (1 bit)']\n"
    assert (tmp_path / "runs/fedexp/accuracy.pdf").read_bytes().startswith(b"%PDF")
    latex = table.outputs[0].text
    accuracies = dict(re.findall(r"^(Fed\w+) .*? & ([\d.]+)\\%", latex, re.MULTILINE))
    assert latex.startswith(r"\begin{tabular}") and list(accuracies) == ["FedExP", "FedCAMS"]
    assert min(map(float, accuracies.values())) > 70
    runs = read_runs(tmp_path / "runs")
    steps = [run.metrics["server_step"].values for run in runs if "server_step" in run.metrics]
    assert len(runs) == 8 and len(steps) == 4 and all(s.min() >= 1 and s.max() > 1 for s in steps)
