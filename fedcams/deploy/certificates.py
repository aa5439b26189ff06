"""The federation's certificate authority, the server's certificate, and the sites' keys."""

import ipaddress
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_SERVER_VALIDITY_DAYS = 825
_AUTHORITY_VALIDITY_DAYS = 20 * 365


@dataclass(frozen=True)
class Identity:
    """A certificate and its private key, in PEM."""

    certificate: bytes
    key: bytes


def create_authority() -> Identity:
    key, name = _generate_key(), _build_name(f"fedcams authority {secrets.token_hex(4)}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = (
        _create_builder(name, name, key, _AUTHORITY_VALIDITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return _sign_certificate(builder, key, key)


def create_server_identity(
    authority: Identity, hosts: Sequence[str], days: int = _SERVER_VALIDITY_DAYS
) -> Identity:
    signer = load_signing_key(authority)
    key, issuer = _generate_key(), x509.load_pem_x509_certificate(authority.certificate).subject
    names = x509.SubjectAlternativeName(map(_build_alternative_name, dict.fromkeys(hosts)))
    builder = (
        _create_builder(_build_name("fedcams server"), issuer, key, days)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(names, critical=False)
    )
    return _sign_certificate(builder, key, signer)


def load_signing_key(authority: Identity) -> ec.EllipticCurvePrivateKey:
    """Return `authority.key`. Raises `ValueError` unless it belongs to the certificate."""
    try:
        key = serialization.load_pem_private_key(authority.key, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an ECDSA private key in PEM format without a passphrase")
    if key.public_key() != x509.load_pem_x509_certificate(authority.certificate).public_key():
        raise ValueError("it is not the key of this federation's ca.crt")
    return key


def is_issued_by(certificate: bytes, authority_certificate: bytes) -> bool:
    """Return whether the issuer name and the signature of `certificate` are the authority's."""
    leaf, issuer = map(x509.load_pem_x509_certificate, (certificate, authority_certificate))
    try:
        leaf.verify_directly_issued_by(issuer)
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def validate_certificate(data: bytes) -> bytes:
    try:
        x509.load_pem_x509_certificate(data)
    except ValueError:
        raise ValueError("it is not a certificate in PEM format") from None
    return data


def get_expiry(certificate: bytes) -> datetime:
    return x509.load_pem_x509_certificate(certificate).not_valid_after_utc


def get_hosts(certificate: bytes) -> list[str]:
    extensions = x509.load_pem_x509_certificate(certificate).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def create_site_key() -> tuple[bytes, str]:
    """Return the private and the public key in OpenSSH format, which stock SuperNodes read."""
    key = _generate_key()
    private = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption())
    return private, format_public_key(key.public_key())


def format_public_key(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()


def parse_public_key(data: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_ssh_public_key(data.decode("utf-8-sig").strip().encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("it is not an ECDSA public key, such as `ssh-keygen -t ecdsa` writes")
    return key


def parse_private_key(data: bytes) -> ec.EllipticCurvePrivateKey:
    try:
        key = serialization.load_ssh_private_key(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an OpenSSH ECDSA private key without a passphrase")
    return key


def _generate_key() -> ec.EllipticCurvePrivateKey:
    # Flower signs every RPC, and P-256 is the fastest curve in OpenSSL.
    return ec.generate_private_key(ec.SECP256R1())


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _create_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=2),  # A site's clock may be behind.
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _sign_certificate(
    builder: x509.CertificateBuilder,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
) -> Identity:
    signer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    certificate = builder.add_extension(signer_id, critical=False).sign(signer, hashes.SHA256())
    return Identity(
        certificate.public_bytes(Encoding.PEM),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
