"""Creating and changing the kits: DIRECTORY/authority, DIRECTORY/server and DIRECTORY/SITE."""

import fcntl
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from conf.session import SITE_NAME
from fedcams.deploy import certificates
from fedcams.deploy.kits import MANIFEST, Address, Kit, Manifest, Member
from strategies.round.secure.keys import PEERS_FILE, SITE_CERTIFICATE_FILE, MaskingKey, certify_site

_RESERVED_NAMES = ("server", "authority")


def create_kits(
    directory: Path, server: Address, sites: Sequence[str], aliases: Sequence[str] = ()
) -> None:
    """`aliases` are further host names or addresses for the server's certificate."""
    if server.host in ("0.0.0.0", "::"):
        raise ValueError(f"sites can't connect to {server.host}: give the server's name or address")
    _validate_site_names(sites)
    authority = certificates.create_authority()
    identity = certificates.create_server_identity(
        authority, [server.host, *aliases, "localhost", "127.0.0.1"]
    )
    key_pairs = {site: certificates.create_site_key() for site in sites}
    members = tuple(
        _certify_member(authority, Member(site, public_key), private_key)
        for site, (private_key, public_key) in key_pairs.items()
    )
    kits = {
        "authority": {"ca.crt": authority.certificate, "ca.key": authority.key},
        "server": {
            MANIFEST: _encode_manifest(Manifest("server", str(server), members=members)),
            "ca.crt": authority.certificate,
            "server.crt": identity.certificate,
            "server.key": identity.key,
        },
    }
    authority_key, credentials = certificates.load_signing_key(authority).public_key(), []
    for member in members:
        private_key, _ = key_pairs[member.name]
        kits[member.name] = _build_site_files(member, server, authority.certificate, private_key)
        site_key = certificates.parse_private_key(private_key)
        key = MaskingKey(member.name, site_key, authority_key, member.certificate)
        credentials.append(key.credential)
    peers = msgspec.json.encode(credentials)
    for site in sites:
        kits[site][PEERS_FILE] = peers
    _write_kits(directory, kits)


def add_site(directory: Path, site: str, key_file: Path | None = None) -> Path:
    """Register `site` with a new key, or with the public key in `key_file`. Return its kit.

    The key is certified if the authority is in `directory`.
    """
    with _lock_server_kit(directory) as kit:
        manifest = kit.read_manifest()
        if site in (active_sites := manifest.list_active_sites()):
            raise ValueError(f"site {site} is a member already. For a new key, revoke it first")
        _validate_site_names([*active_sites, site])
        private_key, public_key = (
            (None, _read_public_key(key_file)) if key_file else certificates.create_site_key()
        )
        for member in manifest.members:
            if member.key == public_key:
                state = "revoked " * member.revoked
                raise ValueError(f"{key_file} is the {state}key of site {member.name}")
        member = Member(site, public_key)
        if _get_authority_path(kit).is_file():
            member = _certify_member(_read_authority(kit), member, private_key)
        files = _build_site_files(member, kit.server, kit.ca_certificate, private_key)
        _write_kits(kit.directory.parent, {site: files})
        _write_members(kit, [*manifest.members, member])
        return kit.directory.parent / site


def revoke_site(directory: Path, site: str) -> None:
    with _lock_server_kit(directory) as kit:
        manifest = kit.read_manifest()
        if site not in (active_sites := manifest.list_active_sites()):
            raise ValueError(f"{site} is not a member. The members are: {', '.join(active_sites)}")
        members = [replace(m, revoked=m.revoked or m.name == site) for m in manifest.members]
        _write_members(kit, members)


def renew_certificate(directory: Path, aliases: Sequence[str] = ()) -> Kit:
    """Replace the server's key and certificate, for the same hosts and `aliases`."""
    with _lock_server_kit(directory) as kit:
        authority = _read_authority(kit)
        hosts = [*kit.read_file("server.crt", certificates.get_hosts), *aliases]
        identity = certificates.create_server_identity(authority, hosts)
        _write_private_file(kit.directory / "server.key", identity.key)
        _write_private_file(kit.directory / "server.crt", identity.certificate)
        return kit


def certify_sites(directory: Path) -> list[Member]:
    """Certify the members' keys that have no certificate yet, and return those members."""
    with _lock_server_kit(directory) as kit:
        authority, members = _read_authority(kit), kit.read_manifest().members
        certified = {
            member: _certify_member(authority, member)
            for member in members
            if not member.revoked and not member.certificate
        }
        site_directories = {member: kit.directory.parent / member.name for member in certified}
        local_kits = {m: d for m, d in site_directories.items() if (d / "site.key.pub").is_file()}
        for member, site_directory in local_kits.items():
            if _read_public_key(site_directory / "site.key.pub") != member.key:
                raise ValueError(
                    f"the server's kit has another key for site {member.name} than "
                    f"{site_directory / 'site.key.pub'}. Nothing was changed"
                )
        for member, site_directory in local_kits.items():
            certificate = certified[member].certificate
            _write_private_file(site_directory / SITE_CERTIFICATE_FILE, certificate)
        _write_members(kit, [certified.get(member, member) for member in members])
        return list(certified.values())


def _get_authority_path(kit: Kit) -> Path:
    return kit.directory.parent / "authority" / "ca.key"


def _read_authority(kit: Kit) -> certificates.Identity:
    key_path = _get_authority_path(kit)
    if not key_path.is_file():
        raise ValueError(f"this needs {key_path}, which `fedcams init` wrote")
    if key_path.with_suffix(".crt").read_bytes() != kit.ca_certificate:
        raise ValueError(f"{key_path.parent} is another federation's authority")
    authority = certificates.Identity(kit.ca_certificate, key_path.read_bytes())
    try:
        certificates.load_signing_key(authority)
    except ValueError as error:
        raise ValueError(f"can't use {key_path}: {error}. Nothing was changed") from error
    return authority


def _certify_member(
    authority: certificates.Identity, member: Member, private_key: bytes | None = None
) -> Member:
    signer = certificates.load_signing_key(authority)
    key = certificates.parse_private_key(private_key) if private_key else member.parse_key()
    return replace(member, certificate=certify_site(signer, member.name, key))


def _validate_site_names(sites: Sequence[str]) -> None:
    if not sites:
        raise ValueError("name at least one site, as in --sites a,b,c")
    for site in sites:
        if not SITE_NAME.fullmatch(site):
            raise ValueError(
                f"invalid site name {site!r}: use up to 64 ASCII letters, digits, '.', '_' or '-', "
                "beginning with a letter or a digit"
            )
        if site.lower() in _RESERVED_NAMES:
            raise ValueError(f"the name {site} is reserved for the {site.lower()}'s directory")
    # Many file systems are case-insensitive.
    name, count = Counter(site.lower() for site in sites).most_common(1)[0]
    if count > 1:
        raise ValueError(f"two sites are named {name}, ignoring case")


def _read_public_key(path: Path) -> str:
    try:
        return certificates.format_public_key(certificates.parse_public_key(path.read_bytes()))
    except ValueError as error:
        raise ValueError(f"can't use {path}: {error}") from error


def _build_site_files(
    member: Member, server: Address, ca_certificate: bytes, private_key: bytes | None
) -> dict[str, bytes]:
    files = {
        MANIFEST: _encode_manifest(Manifest("site", str(server), member.name)),
        "ca.crt": ca_certificate,
        "site.key.pub": f"{member.key}\n".encode(),
        "site.key": private_key,
        SITE_CERTIFICATE_FILE: member.certificate,
    }
    return {name: data for name, data in files.items() if data}


def _encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest)) + b"\n"


@contextmanager
def _lock_server_kit(directory: Path) -> Iterator[Kit]:
    """Serialize changes, so that a concurrent `add` can't undo a revocation."""
    server_directory = directory / "server"
    kit = Kit(server_directory if server_directory.is_dir() else directory.resolve(), "server")
    descriptor = os.open(kit.directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield kit
    finally:
        os.close(descriptor)


def _write_members(kit: Kit, members: Sequence[Member]) -> None:
    manifest = replace(kit.read_manifest(), members=tuple(members))
    _write_private_file(kit.directory / MANIFEST, _encode_manifest(manifest))


def _write_kits(directory: Path, kits: Mapping[str, Mapping[str, bytes]]) -> None:
    """Write `kits[name][file_name]` under `directory`. A failure leaves none of them."""
    for name in kits:
        if os.path.lexists(directory / name):
            raise ValueError(f"{directory / name} exists, and nothing is overwritten: move it away")
    created: list[Path] = []
    try:
        for name, files in kits.items():
            (directory / name).mkdir(mode=0o700, parents=True)
            created.append(directory / name)
            # Kits are often created inside a checkout.
            for file_name, data in {".gitignore": b"*\n", **files}.items():
                _write_private_file(directory / name / file_name, data)
    except BaseException:
        for path in created:
            shutil.rmtree(path)
        raise


def _write_private_file(path: Path, data: bytes) -> None:
    """Write atomically with mode 600. The directory's owner owns the file, also if root writes."""
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        if os.geteuid() == 0:
            owner = path.parent.stat()
            os.fchown(file.fileno(), owner.st_uid, owner.st_gid)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)
