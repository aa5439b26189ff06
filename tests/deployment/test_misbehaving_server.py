"""Real nodes, and a server that departs from the protocol of secure aggregation."""

import logging
import uuid
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from msgspec import structs
from scipy import stats

from benchmarks.deployment.local import LocalDeployment
from compression.dense import DensePayload
from conf.compose import compose
from conf.session import Masking, get_site_settings
from fedcams.deploy.kits import Kit
from server_app.clients.sites import SiteDispatcher
from server_app.run import Run
from strategies.round.secure.fixed_point import Quantization, decode_sum
from strategies.round.secure.keys import MaskingKey, certify_site
from strategies.round.server import ServerProtocol
from strategies.round.wire import (
    Frame,
    Masked,
    MaskRequest,
    Ready,
    Response,
    Revealed,
    Section,
    SeedRequest,
    Trained,
    Work,
    unpack,
)
from transport.grpc.superlink import serve_superlink

SITES = "abcd"
MASKING = Masking("examples", 10_000)
QUANTIZATION = Quantization([32], np.array([2.0**-20], np.float32))


class ScriptedServer:
    """It sends whatever a test builds. Site a requires masks, and the others have the default."""

    def __init__(self, deployment, exits):
        self.deployment, self.kit = deployment, Kit(deployment.kits / "server", "server")
        identity = self.kit.read_server_identity()
        self._link = exits.enter_context(
            serve_superlink(
                f"127.0.0.1:{deployment.port}",
                get_key_pair=lambda: (identity.key, identity.certificate),
                settings_frame=b"",
                read_members=lambda: self.kit.read_manifest().members,
                max_survey_bytes=1 << 24,
            )
        )
        settings = compose(["clients.total=4", "local.epochs=1", "local.batch_size=100"])
        self._nodes = {site: self._start_node(site) for site in SITES}
        self.sites = SiteDispatcher(self._link, settings)
        self.sites.wait_for_sites()
        run = Run(settings, exits, resume=False, is_simulated=False)
        run.build_workload(run.describe_data(self.sites.registry.surveys))
        run.open_directory(data=None, sites=list(SITES), base=deployment.directory, has_data=False)
        self._session = run.build_session(get_site_settings(settings))
        self.protocol = ServerProtocol(run.context)
        self.protocol.update_population(len(SITES))

    def _start_node(self, site):
        required = ["privacy.secure_aggregation=true"] * (site == "a")
        return self.deployment.start_node(site, "--stay", *required)

    def restart_node(self, client):
        old_nodes, site = set(self.sites.registry.nodes.values()), SITES[client]
        self._nodes[site].kill()
        self._nodes[site] = self._start_node(site)
        self.sites.wait_for_new_nodes(old_nodes)

    def begin_run(self):
        self._session = replace(self._session, run=uuid.uuid4().hex)

    def send(self, client, message):
        node = self.sites.registry.nodes[SITES[client]]
        calls = self._link.send_requests([(node, Frame(message))])
        while True:
            for _, frame in self._link.poll_responses(calls):
                response = unpack(frame, Response)
                return response.replies[0] if hasattr(response, "replies") else response

    def train(self, client, round=1, masking=MASKING, **changes):
        request = structs.replace(self.protocol.build_request(client, round, 0.05), **changes)
        session = replace(self._session, masking=masking).serialize()
        return self.send(client, Work(uuid.uuid4().bytes, Section(session), [request]))

    def train_all(self, round=1):
        ready = {client: self.train(client, round) for client in range(len(SITES))}
        assert all(isinstance(reply, Ready) for reply in ready.values()), ready
        return ready

    def build_mask_request(self, client, ready):
        return MaskRequest(
            ready[client].state_id,
            list(ready),
            b"".join(reply.nonce for reply in ready.values()),
            [self.sites.get_credential(member).key_id for member in ready],
            [],
            QUANTIZATION.serialize(),
        )

    def collect_uploads(self, ready):
        return [self.send(client, self.build_mask_request(client, ready)) for client in ready]

    def collect_seeds(self, ready):
        return [self.send(client, SeedRequest(ready[client].state_id)).seed for client in ready]

    def unmask(self, uploads, seeds):
        total = QUANTIZATION.create_vector(2, [self.protocol.context.layout.size])
        for upload in uploads:
            total.add_serialized(upload.values.data)
        return total.add_masks((-1, seed) for seed in seeds)


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with ExitStack() as exits:
        deployment = exits.enter_context(
            LocalDeployment(tmp_path_factory.mktemp("scripted"), SITES)
        )
        exits.callback(logging.getLogger("fedcams").setLevel, logging.getLogger("fedcams").level)
        yield ScriptedServer(deployment, exits)


@pytest.fixture
def server(module_server):
    module_server.begin_run()
    return module_server


def remove_client(ready, removed):
    return {client: reply for client, reply in ready.items() if client != removed}


def compute_uniformity(data):
    """Return the p-value of a chi-squared test of the bytes."""
    return stats.chisquare(np.bincount(np.frombuffer(data, np.uint8), minlength=256)).pvalue


def test_one_site_s_upload_is_uniform_and_only_the_sum_has_the_updates(server):
    ready = server.train_all()
    uploads, seeds = server.collect_uploads(ready), server.collect_seeds(ready)
    for upload, seed in zip(uploads, seeds, strict=True):
        assert compute_uniformity(upload.values.data) > 1e-6
        assert compute_uniformity(server.unmask([upload], [seed]).serialize()) > 1e-6
    assert compute_uniformity(server.unmask(uploads[:3], seeds[:3]).serialize()) > 1e-6
    total = server.unmask(uploads, seeds)
    assert compute_uniformity(total.serialize()) < 1e-100
    assert decode_sum(total, 4, [False]).scalars[0] == 1437  # The digits' training set.
    server.begin_run()
    plain = server.train(1, masking=None)
    assert isinstance(plain, Trained)
    assert compute_uniformity(plain.delta.data) < 1e-100


def test_each_site_refuses_a_replayed_cohort(server):
    old = server.train_all()
    assert all(isinstance(upload, Masked) for upload in server.collect_uploads(old))
    for round in (1, 2):
        for client, reply in server.train_all(round).items():
            replay = server.build_mask_request(client, old)
            assert "not for the update" in server.send(client, replay).detail
            replay = structs.replace(replay, state_id=reply.state_id)
            assert "a replay" in server.send(client, replay).detail
            assert "not for the update" in server.send(client, SeedRequest(reply.state_id)).detail


def test_each_site_refuses_a_second_cohort_for_a_round_also_after_a_restart(server):
    ready = server.train_all()
    server.collect_uploads(ready)
    server.collect_seeds(ready)
    server.restart_node(1)
    ready = server.train_all()
    assert all(reply.opened_cohort == [0, 1, 2, 3] for reply in ready.values())
    for refusal in server.collect_uploads(remove_client(ready, 3)):
        assert "opened round 1 under another cohort" in refusal.detail
    assert all(isinstance(upload, Masked) for upload in server.collect_uploads(ready))


def test_an_abandoned_upload_stays_masked(server):
    """The server pretends that site d's upload was lost, and subtracts the two cohorts' sums."""
    ready = server.train_all()
    abandoned = server.collect_uploads(ready)
    smaller = remove_client(ready, 3)
    uploads, seeds = server.collect_uploads(smaller), server.collect_seeds(smaller)
    assert decode_sum(server.unmask(uploads, seeds), 3, [False]) is not None
    last_seed = server.send(3, SeedRequest(ready[3].state_id))
    assert isinstance(last_seed, Revealed)
    seeds = [*server.collect_seeds(smaller), last_seed.seed]
    assert compute_uniformity(server.unmask(abandoned, seeds).serialize()) > 1e-6


def test_each_site_refuses_a_cohort_below_its_minimum(server):
    ready = server.train_all()
    for client, reply in ready.items():
        (refusal,) = server.collect_uploads({client: reply})
        assert "privacy.min_cohort_size" in refusal.detail
    required, default = server.collect_uploads({0: ready[0], 1: ready[1]})
    assert "privacy.min_cohort_size is 3" in required.detail
    assert isinstance(default, Masked)


def test_each_site_refuses_a_substituted_or_repeated_key(server):
    server_key = load_pem_private_key(server.kit.read_server_identity().key, None)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = certify_site(server_key, "e", key.public_key())
    forged = MaskingKey("e", key, server_key.public_key(), certificate).credential
    ready = server.train_all()
    for client in ready:
        request = server.build_mask_request(client, ready)
        target, other, _ = remove_client(ready, client)
        genuine = server.sites.get_credential(target)
        for credential, message in [
            (forged, "has not certified"),
            (structs.replace(genuine, public_key=forged.public_key), "has not certified"),
            (structs.replace(forged, certificate=genuine.certificate), "has not certified"),
            (server.sites.get_credential(other), "one site twice"),
            (server.sites.get_credential(client), "one site twice"),
        ]:
            request.key_ids[target], request.credentials = credential.key_id, [credential]
            assert message in server.send(client, request).detail


def test_each_site_refuses_to_send_a_plain_update(server):
    assert "privacy.secure_aggregation=true" in server.train(0, masking=None).detail
    ready = server.train_all()
    server.collect_uploads(ready)
    server.collect_seeds(ready)
    for client in (1, 2, 3):
        assert "asks for plain updates" in server.train(client, 2, masking=None).detail


def test_masks_don_t_cancel_if_one_site_got_another_rate_or_model(server):
    model = Section(DensePayload(server.protocol.model * 0))
    for round, changes in enumerate([{"lr": 1e-9}, {"model": model}], 1):
        ready = server.train_all(round) | {2: server.train(2, round, **changes)}
        total = server.unmask(server.collect_uploads(ready), server.collect_seeds(ready))
        assert decode_sum(total, 4, [False]) is None
