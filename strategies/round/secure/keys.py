"""The keys of secure aggregation, and the chain of signatures by which sites accept each other's.

The server only relays these. If the federation's authority has created a site's private key, it
signs the site's name and X25519 key. Otherwise it signs the name and the ECDSA key, with which the
site signs its X25519 key. X.509 would be four times as long.

    certificate = hash of the name (8 bytes) | the authority's signature (64) | any ECDSA key
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strategies.round.wire import Credential

SITE_CERTIFICATE_FILE, PEERS_FILE = "site.cert", "peers.json"
_NAME_BYTES = 8
_POINT_OFFSET = _NAME_BYTES + 64
_CURVES: dict[int, ec.EllipticCurve] = {33: ec.SECP256R1(), 49: ec.SECP384R1(), 67: ec.SECP521R1()}
_CERTIFICATE_LABEL, _KEY_LABEL = b"fedcams site certificate", b"fedcams masking key"
_ECDSA = ec.ECDSA(hashes.SHA256())


class Peer(NamedTuple):
    name_hash: bytes
    public_key: bytes


def derive_key(secret: bytes, context: bytes, length: int) -> bytes:
    return HKDF(hashes.SHA256(), length, salt=None, info=context).derive(secret)


def certify_site(
    authority: ec.EllipticCurvePrivateKey,
    site: str,
    key: ec.EllipticCurvePrivateKey | ec.EllipticCurvePublicKey,
) -> bytes:
    name_hash = _hash_name(site)
    if isinstance(key, ec.EllipticCurvePrivateKey):
        public_key = _derive_masking_key(key).public_key().public_bytes_raw()
        return name_hash + _sign_data(authority, _KEY_LABEL + name_hash + public_key)
    point = _encode_point(key)
    return name_hash + _sign_data(authority, _CERTIFICATE_LABEL + name_hash + point) + point


def attach_certificate(credential: Credential, certificate: bytes) -> Credential:
    signature = b"" if len(certificate) == _POINT_OFFSET else credential.signature
    return Credential(certificate, credential.public_key, signature)


def _derive_masking_key(site_key: ec.EllipticCurvePrivateKey) -> X25519PrivateKey:
    secret = site_key.private_numbers().private_value.to_bytes(66)
    return X25519PrivateKey.from_private_bytes(derive_key(secret, _KEY_LABEL, 32))


class MaskingKey:
    """A site's X25519 key. It derives from the site's private key, so it needs no file."""

    def __init__(
        self,
        site: str,
        site_key: ec.EllipticCurvePrivateKey,
        authority: ec.EllipticCurvePublicKey,
        certificate: bytes,
    ) -> None:
        """`certificate` is empty if only the server has it."""
        self._private_key = _derive_masking_key(site_key)
        self._authority_point = _encode_point(authority)
        public_key = self._private_key.public_key().public_bytes_raw()
        self.peer = Peer(_hash_name(site), public_key)
        signature = _sign_data(site_key, _KEY_LABEL + b"".join(self.peer))
        self.credential = attach_certificate(Credential(b"", public_key, signature), certificate)

    def verify_peer(self, credential: Credential) -> tuple[Peer, bytes]:
        """Return the peer and the secret that the two share. Raises `ValueError`."""
        peer = _verify_credential(self._authority_point, credential)
        return peer, self._private_key.exchange(X25519PublicKey.from_public_bytes(peer.public_key))


@lru_cache(maxsize=4096)  # Simulated clients verify the same credentials.
def _verify_credential(authority_point: bytes, credential: Credential) -> Peer:
    certificate = credential.certificate
    name_hash, point = certificate[:_NAME_BYTES], certificate[_POINT_OFFSET:]
    signer, signature = authority_point, certificate[_NAME_BYTES:_POINT_OFFSET]
    try:
        if point:
            _verify_signature(signer, signature, _CERTIFICATE_LABEL + name_hash + point)
            signer, signature = point, credential.signature
        _verify_signature(signer, signature, _KEY_LABEL + name_hash + credential.public_key)
    except (InvalidSignature, KeyError, ValueError):
        raise ValueError("the federation's authority has not certified it") from None
    return Peer(name_hash, credential.public_key)


def _hash_name(site: str) -> bytes:
    return hashlib.sha256(site.lower().encode()).digest()[:_NAME_BYTES]


def _encode_point(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def _sign_data(key: ec.EllipticCurvePrivateKey, data: bytes) -> bytes:
    """Unlike DER, the result has a fixed length, which keeps byte counts reproducible."""
    numbers = utils.decode_dss_signature(key.sign(data, _ECDSA))
    return b"".join(number.to_bytes((key.key_size + 7) // 8) for number in numbers)


def _verify_signature(point: bytes, signature: bytes, data: bytes) -> None:
    key = ec.EllipticCurvePublicKey.from_encoded_point(_CURVES[len(point)], point)
    half = len(signature) // 2
    numbers = int.from_bytes(signature[:half]), int.from_bytes(signature[half:])
    key.verify(utils.encode_dss_signature(*numbers), data, _ECDSA)
