import os
import stat
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedcams.deploy import certificates, federation, identity
from fedcams.deploy.kits import Address, Kit
from fedcams.deploy.server import compose_server_settings

SERVER = Address("fl.example.org", 9092)


@pytest.fixture
def directory(tmp_path):
    federation.create_kits(tmp_path / "kits", SERVER, ["b", "a"])
    return tmp_path / "kits"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_members(directory):
    return [
        (m.name, m.revoked) for m in Kit(directory / "server", "server").read_manifest().members
    ]


def test_each_secret_is_in_one_kit_and_readable_only_by_its_owner(tmp_path):
    before = os.umask(0)
    try:
        federation.create_kits(tmp_path, SERVER, ["a", "b"])
    finally:
        os.umask(before)
    secrets = {path: data for path, data in read_files(tmp_path).items() if b"PRIVATE KEY" in data}
    names = sorted(str(path.relative_to(tmp_path)) for path in secrets)
    assert names == ["a/site.key", "authority/ca.key", "b/site.key", "server/server.key"]
    assert len(set(secrets.values())) == 4
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*"))


def test_nothing_is_overwritten(directory):
    before = read_files(directory)
    with pytest.raises(ValueError, match="nothing is overwritten"):
        federation.create_kits(directory, SERVER, ["new"])
    with pytest.raises(ValueError, match="a member already"):
        federation.add_site(directory, "a")
    assert read_files(directory) == before


@pytest.mark.parametrize(
    "sites", [[], ["../up"], ["a b"], ["Server"], ["authority"], ["a", "A"], ["é"], ["a\n"]]
)
def test_bad_names_are_rejected_and_nothing_is_written(tmp_path, sites):
    with pytest.raises(ValueError, match=r"name"):
        federation.create_kits(tmp_path / "kits", SERVER, sites)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [("h.example", "h.example", 9092), ("192.0.2.7:443", "192.0.2.7", 443), ("[::1]:7", "::1", 7)],
)
def test_addresses_are_read(text, host, port):
    assert Address.parse(text) == Address(host, port) == Address.parse(str(Address(host, port)))


@pytest.mark.parametrize("text", ["", "https://h", "h:0", "h:70000", "h:x", "::1", "a b"])
def test_an_invalid_address_is_rejected(text):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize(("start", "end"), [("", " me@site\n"), ("\ufeff", "\r\n")])
def test_a_site_can_bring_its_own_key(directory, tmp_path, start, end):
    _, public = certificates.create_site_key()
    (tmp_path / "key.pub").write_bytes((start + public + end).encode())
    kit = federation.add_site(directory / "server", "c", tmp_path / "key.pub")
    assert not (kit / "site.key").exists()
    assert Kit(directory / "server", "server").read_manifest().members[-1].key == public


def test_a_private_or_foreign_or_revoked_key_is_not_registered(directory, tmp_path):
    other = ed25519.Ed25519PrivateKey.generate().public_key()
    (tmp_path / "ed.pub").write_bytes(other.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))
    for path in (tmp_path / "ed.pub", directory / "a" / "site.key"):
        with pytest.raises(ValueError, match="not an ECDSA public key"):
            federation.add_site(directory, "c", path)
    federation.revoke_site(directory, "a")
    with pytest.raises(ValueError, match="the revoked key of site a"):
        federation.add_site(directory, "c", directory / "a" / "site.key.pub")


def test_a_revoked_site_can_return_with_a_new_key(directory):
    federation.revoke_site(directory, "a")
    (directory / "a").rename(directory / "a-old")
    federation.add_site(directory, "a")
    assert list_members(directory) == [("b", False), ("a", True), ("a", False)]


def test_the_wrong_directory_is_named_with_the_right_one(directory):
    with pytest.raises(ValueError, match=r"Did you mean .*kits/server\?"):
        Kit(directory, "server")
    with pytest.raises(ValueError, match="is a site's kit, and this needs a server's"):
        Kit(directory / "a", "server")


def test_the_default_output_depends_only_on_the_identifying_settings(directory):
    def get_output(*overrides):
        return compose_server_settings(
            Kit(directory / "server", "server"), overrides, directory
        ).output

    first = get_output("rounds=5")
    federation.add_site(directory, "c")
    assert get_output("rounds=9", "faults.quorum=1") == first
    assert len({first, get_output("seed=1"), get_output("strategy=fedcams")}) == 3


@pytest.mark.parametrize(
    ("key_file", "message"),
    [
        ("authority/ca.key", "not the key of this federation's ca.crt"),
        ("server/server.key", "not the key of this federation's ca.crt"),
        ("a/site.key", "not an ECDSA private key in PEM format"),
        ("a/ca.crt", "not an ECDSA private key in PEM format"),
    ],
)
def test_renew_with_a_foreign_key_changes_nothing(directory, tmp_path, key_file, message):
    federation.create_kits(tmp_path / "other", SERVER, ["a"])
    (directory / "authority/ca.key").write_bytes((tmp_path / "other" / key_file).read_bytes())
    before = read_files(directory)
    with pytest.raises(ValueError, match=rf"authority/ca\.key: it is {message}"):
        federation.renew_certificate(directory)
    assert read_files(directory) == before


def test_the_server_rejects_a_certificate_of_another_authority_until_renewed(directory, tmp_path):
    federation.create_kits(tmp_path / "other", SERVER, ["a"])
    for name in ("server/server.crt", "server/server.key"):
        (directory / name).write_bytes((tmp_path / "other" / name).read_bytes())
    with pytest.raises(ValueError, match=r"server\.crt is not signed by .*ca\.crt"):
        Kit(directory / "server", "server").read_server_identity()
    identity = federation.renew_certificate(directory).read_server_identity()
    assert identity.certificate == (directory / "server/server.crt").read_bytes()


def test_an_ipv6_address_takes_the_form_that_grpc_verifies():
    assert str(Address.parse("[0:0:0:0:0:0:0:1]:7")) == "[::1]:7"


def test_an_expiring_authority_is_reported_repeatedly(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(certificates, "_AUTHORITY_VALIDITY_DAYS", 30)
    monkeypatch.setattr(identity, "_WARNING_INTERVAL_SECONDS", 0)
    federation.create_kits(tmp_path, Address("127.0.0.1", 1), ["a"])
    watcher = identity.IdentityWatcher(Kit(tmp_path / "server", "server"))
    results = iter([False, False, True])
    watcher.poll_until(SimpleNamespace(wait=lambda _: next(results)))
    assert caplog.text.count("ca.crt expires on") == 3
