"""Deadlines and the quorum, with real handlers behind a transport with a simulated clock."""

import logging
from itertools import count
from types import SimpleNamespace

import pytest

from client_app.handler import RequestHandler
from client_app.site import LocalSite
from conf.compose import compose
from server_app.clients import site_registry, sites
from server_app.deployment import deploy
from strategies.round import wire
from strategies.round.client import ClientProtocol
from strategies.round.wire import Request, Work

SETTINGS = ("clients.total=3", "local.epochs=1", "local.batch_size=200", "threads=1", "device=cpu")
SETTINGS += ("strategy=fedcams", "strategy.server_lr=0.01")


class Network:
    """`delay(site, round)` is a site's time for a request, and `online(site, now)` its state."""

    def __init__(self, directory, delay, online, site_overrides=lambda site: ()):
        self.now, self._delay, self._online = 0.0, delay, online
        self._sites = dict(enumerate("abc"))
        self._handlers = {
            n: RequestHandler(LocalSite(s, directory / s, ["threads=1", *site_overrides(s)]))
            for n, s in self._sites.items()
        }
        self._due, self._ids = {}, map(str, count())

    def list_nodes(self):
        return [node for node, site in self._sites.items() if self._online(site, self.now)]

    def send_requests(self, requests):
        calls = []
        for node, frame in requests:
            request = wire.unpack(frame, Request)
            work = isinstance(request, Work)
            delay = self._delay(self._sites[node], request.requests[0].round) if work else 0
            calls.append(next(self._ids))
            self._due[calls[-1]] = (
                self.now + delay,
                bytes(self._handlers[node].handle_request(bytes(frame))),
            )
        return calls

    def poll_responses(self, calls):
        ready = [call for call in calls if self._due[call][0] <= self.now]
        self.now += 0.01 if ready else 0.5
        return [(call, self._due.pop(call)[1]) for call in ready]


@pytest.fixture
def run(tmp_path, monkeypatch, read_run):
    numbers = count()

    def run(*overrides, delay=lambda site, round: 1, online=lambda site, now: True):
        directory = tmp_path / str(next(numbers))
        network = Network(directory, delay, online)
        for module in (sites, site_registry):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: network.now))
        deploy(compose([*SETTINGS, *overrides, f"output={directory}/run"]), lambda: network)
        finished = read_run(directory / "run")
        finished.seconds = network.now
        finished.answered = ["".join(line["answered"]) for line in finished.metrics]
        return finished

    return run


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedcams"), "propagate", True)
    caplog.set_level(logging.INFO, "fedcams")
    return caplog


def test_a_round_ends_at_its_deadline_with_those_that_replied(run):
    result = run("rounds=1", "faults.deadline=10", delay=lambda s, _: 1e9 if s == "c" else 1)
    assert result.answered == ["ab"]
    assert result.metrics[0]["dropped"]["c"].startswith("it missed the deadline, after 10.")


def test_a_late_reply_counts_for_nothing_however_late(run):
    def run_with_delay(seconds):
        def delay(site, round):
            return seconds if (site, round) == ("c", 2) else 8

        return run("rounds=5", "faults.deadline=10", delay=delay)

    soon, later = run_with_delay(12), run_with_delay(17)
    assert soon.answered == later.answered == ["abc", "ab", "ab", "abc", "abc"]
    assert soon.has_same_model(later)


def test_the_default_deadline_keeps_a_site_that_is_always_slow(run):
    assert run("rounds=4", delay=lambda s, _: 200 if s == "c" else 1).answered == ["abc"] * 4


def test_the_default_deadline_drops_a_site_that_slows_down_only_once(run):
    result = run("rounds=12", delay=lambda s, round: 5 if round == 1 else 100 if s == "c" else 15)
    assert [line["round"] for line in result.metrics if "dropped" in line] == [2]
    assert result.answered[-3:] == ["abc"] * 3


def test_the_default_deadline_waits_for_a_site_that_the_quorum_needs(run):
    result = run("rounds=2", "faults.quorum=1", delay=lambda s, r: 900 if (s, r) == ("c", 2) else 1)
    assert result.answered == ["abc"] * 2 and "attempts" not in result.metrics[1]


def test_a_site_that_goes_offline_in_a_round_is_left_out(run):
    result = run("rounds=2", delay=lambda s, _: 10, online=lambda s, now: s != "b" or now < 5)
    assert result.answered == ["ac", "ac"]
    assert result.metrics[0]["dropped"] == {"b": "it went offline"}


def test_below_the_quorum_a_round_is_tried_again_and_ends_as_without_the_fault(run, log):
    arguments = ("rounds=3", "faults.quorum=1")
    faulty_run = run(
        *arguments, delay=lambda s, _: 10, online=lambda s, now: s != "b" or not 15 < now < 40
    )
    assert [line.get("attempts") for line in faulty_run.metrics] == [None, 2, None]
    assert "Round 2 has 2 replies and needs 3 (b: it went offline). Trying" in log.text
    assert faulty_run.has_same_model(run(*arguments))


def test_a_quorum_that_never_returns_ends_the_run_with_who_is_missing(run):
    with pytest.raises(RuntimeError, match=r"=50 s: 1 of 3 sites .* \(b, c\); a round needs 2"):
        run("rounds=99", "faults.patience=50", online=lambda s, now: s == "a" or now < 5)


def test_a_late_joiner_is_sampled_like_the_others(run):
    arguments = ("rounds=60", "clients.per_round=1", "faults.grace=0", "eval.every=60")
    answered = run(*arguments, online=lambda s, now: s != "c" or now > 3).answered
    assert "c" not in answered[:2]
    assert all(10 <= answered.count(site) <= 30 for site in "abc")


class RevokingNetwork(Network):
    """Site c goes offline at 2 s, and is revoked at 20 s."""

    def list_members(self):
        return ["a", "b", "c"] if self.now < 20 else ["a", "b"]

    def get_site_name(self, node):
        return self._sites[node]

    def get_certificate(self, site):
        return b""

    def limit_reply_bytes(self, most):
        pass


@pytest.mark.parametrize("codec", ["none", "twoway"])
def test_revoking_a_dead_site_lets_a_full_quorum_continue(run, monkeypatch, log, codec):
    monkeypatch.setitem(globals(), "Network", RevokingNetwork)
    overrides = ("rounds=5", "faults.quorum=1", "strategy=scaffold", f"compression={codec}")
    result = run(*overrides, online=lambda site, now: site != "c" or now < 2)
    assert (result.answered[0], result.answered[-1]) == ("abc", "ab")
    assert "Client" not in log.text  # None needed a repair.


def test_one_site_s_nan_beside_an_offline_site_is_retried(run, monkeypatch):
    def corrupt_update(self, decoded, **result):
        if (decoded.request.round, decoded.request.client) == (2, 0):
            result["delta"].fill_(float("nan"))
        return compress_update(self, decoded, **result)

    compress_update = ClientProtocol.compress_update
    monkeypatch.setattr(ClientProtocol, "compress_update", corrupt_update)
    result = run("rounds=2", online=lambda site, now: site != "c" or not 1 < now < 30)
    assert result.answered[1] == "bc" and result.metrics[1]["attempts"] > 1


@pytest.mark.parametrize("slow_site", "ac")
def test_an_unusable_reply_does_not_count_towards_the_quorum(run, monkeypatch, slow_site):
    def claim_no_examples(self, decoded, **result):
        if (decoded.request.round, decoded.request.client) == (2, 1):
            result["example_count"] = 0
        return compress_update(self, decoded, **result)

    compress_update = ClientProtocol.compress_update
    monkeypatch.setattr(ClientProtocol, "compress_update", claim_no_examples)
    result = run(
        "rounds=2", delay=lambda site, round: 900 if (site, round) == (slow_site, 2) else 1
    )
    assert result.answered[1] == "ac" and "attempts" not in result.metrics[1]
