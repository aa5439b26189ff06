"""Sites with files of their own, and a server that has none."""

import numpy as np
import pytest

ROW_COUNTS = {"a": 100, "b": 200, "c": 300}
SETTINGS = ("data=csv", "data.label=outcome", "rounds=8", "strategy=fedavg", "faults.quorum=1")


def start_sites(deployment, label_at_c="outcome"):
    nodes = []
    for site, row_count in ROW_COUNTS.items():
        values = np.random.default_rng(row_count).normal(size=(row_count, 2))
        lines = [f"x,y,{label_at_c if site == 'c' else 'outcome'}"]
        lines += [f"{x:.3f},{y:.3f},{'up' if x > y else 'down'}" for x, y in values]
        (deployment.directory / f"{site}.csv").write_text("\n".join(lines))
        nodes.append(deployment.start_node(site, f"data.path={site}.csv"))
    return nodes


def test_each_site_trains_on_its_whole_file_and_scores_its_own_held_out_part(deployment):
    for process in [deployment.start_server("run", *SETTINGS), *start_sites(deployment)]:
        process.assert_exit_success()
    last = deployment.read_metrics("run")[-1]
    held_out = {site: score["examples"] for site, score in last["sites"].items()}
    assert held_out == pytest.approx(
        {site: row_count / 5 for site, row_count in ROW_COUNTS.items()}, abs=2
    )
    correct_count = sum(
        score["test_accuracy"] * score["examples"] for score in last["sites"].values()
    )
    assert last["test_accuracy"] == pytest.approx(correct_count / sum(held_out.values()))
    assert last["test_accuracy"] > 0.9


def test_a_sites_bad_file_is_explained_at_the_site_and_not_quoted_to_the_server(deployment):
    server = deployment.start_server("run", *SETTINGS)
    *_, c = start_sites(deployment, label_at_c="confidential")
    assert c.wait() == 78
    assert "confidential" in c.output
    server.wait_for_output("Site c can't join: it can't use its data")
    assert "confidential" not in server.output
