"""Reading a kit: the directory with the keys and addresses that one machine needs."""

import ipaddress
import logging
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric import ec

from fedcams.deploy import certificates

log = logging.getLogger("fedcams")

DEFAULT_PORT = 9092
MANIFEST = "kit.json"
T = TypeVar("T")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w][\w.-]*))(?::(\d{1,5}))?", text, re.A)
        if not match or not 0 < (port := int(match[3] or default_port)) < 65536:
            raise ValueError(
                f"{text!r} is not HOST or HOST:PORT, as in fl.example.org, 192.0.2.7:9092 or "
                "[2001:db8::7]:9092"
            )
        # gRPC matches an IPv6 address with the certificate's only in its canonical form.
        return cls(str(ipaddress.IPv6Address(match[1])) if match[1] else match[2], port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Member(msgspec.Struct, frozen=True):
    name: str
    key: str
    """The public key in OpenSSH format."""
    revoked: bool = False
    certificate: bytes = b""
    """The authority's signature of `key`, by which other sites accept it for secure aggregation."""

    def parse_key(self) -> ec.EllipticCurvePublicKey:
        return certificates.parse_public_key(self.key.encode())


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Literal["server", "site"]
    server: str
    site: str = ""
    members: tuple[Member, ...] = ()
    """In the server's kit: every key that was ever registered, oldest first."""

    def list_active_sites(self) -> list[str]:
        return [member.name for member in self.members if not member.revoked]


class Kit:
    def __init__(self, directory: Path, role: Literal["server", "site"]) -> None:
        self.directory = directory.absolute()
        if not (directory / MANIFEST).is_file():
            kits = sorted(path.parent for path in directory.glob(f"*/{MANIFEST}"))
            matches = [kit for kit in kits if (kit.name == "server") == (role == "server")]
            advice = f"Did you mean {matches[0]}?" if matches else "`fedcams init` creates kits"
            raise ValueError(f"{directory} is not a kit: it has no {MANIFEST}. {advice}")
        manifest = self.read_manifest()
        if manifest.role != role:
            raise ValueError(f"{directory} is a {manifest.role}'s kit, and this needs a {role}'s")
        self.site, self.server = manifest.site, Address.parse(manifest.server)
        self.ca_certificate = self.read_file("ca.crt", certificates.validate_certificate)

    def read_manifest(self) -> Manifest:
        return self.read_file(MANIFEST, lambda data: msgspec.json.decode(data, type=Manifest))

    def read_file(self, name: str, parse: Callable[[bytes], T]) -> T:
        path = self.directory / name
        try:
            return parse(path.read_bytes())
        except OSError as error:
            raise OSError(f"can't read {path}: {error.strerror}") from error
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"can't use {path}: {error}") from error

    def read_secret(self, name: str, parse: Callable[[bytes], T]) -> T:
        value, path = self.read_file(name, parse), self.directory / name
        if path.stat().st_mode & 0o077:
            log.warning("Other users can read %s. Run: chmod 600 %s", path, path)
        return value

    def read_server_identity(self) -> certificates.Identity:
        certificate = self.read_file("server.crt", certificates.validate_certificate)
        key = self.read_secret("server.key", bytes)
        certificate_path, key_path = self.directory / "server.crt", self.directory / "server.key"
        try:  # gRPC would report only that it can't listen.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate_path, key_path)
        except ssl.SSLError as error:
            raise ValueError(
                f"{key_path} is not the key of server.crt: run `fedcams renew`"
            ) from error
        if not certificates.is_issued_by(certificate, self.ca_certificate):
            raise ValueError(
                f"{certificate_path} is not signed by {self.directory / 'ca.crt'}, so sites "
                "would reject it: run `fedcams renew` with this federation's authority/ca.key"
            )
        self.check_expiry(certificate)
        return certificates.Identity(certificate, key)

    def check_expiry(self, server_certificate: bytes) -> None:
        """Raise `ValueError` if it or the authority's has expired. Warn in the last 60 days."""
        for name, certificate, remedy in (
            ("ca.crt", self.ca_certificate, "create new kits with `fedcams init`"),
            ("server.crt", server_certificate, "run `fedcams renew`"),
        ):
            path, expiry = self.directory / name, certificates.get_expiry(certificate)
            if expiry < datetime.now(UTC):
                raise ValueError(f"{path} expired on {expiry:%F}: {remedy}")
            if expiry < datetime.now(UTC) + timedelta(days=60):
                log.warning("%s expires on %s: %s", path, expiry.date(), remedy)
