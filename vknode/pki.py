"""Making keys and certificates, and handing them to `ssl`."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_YEAR = timedelta(days=365)
_SIGNS = x509.KeyUsage(
    digital_signature=True,
    key_cert_sign=True,
    crl_sign=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    encipher_only=False,
    decipher_only=False,
)


@dataclass(frozen=True)
class KeyPair:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @property
    def key_pem(self) -> bytes:
        return _pem(self.key)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)


def issue(
    name: str,
    *,
    issuer: KeyPair | None = None,
    groups: Sequence[str] = (),
    addresses: Sequence[str] = (),
    lifetime: timedelta = _YEAR,
) -> KeyPair:
    """A certificate for a client or a server. With no issuer it is a self-signed CA."""
    key = ec.generate_private_key(ec.SECP256R1())
    signer = issuer.key if issuer else key
    subject = _subject(name, groups)
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.certificate.subject if issuer else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=not issuer, path_length=None), critical=True)
    )
    # Python 3.13 verifies strictly by default, and then demands these.
    subject_key = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    signer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    builder = builder.add_extension(subject_key, False).add_extension(signer_key, False)
    if not issuer:
        builder = builder.add_extension(_SIGNS, critical=True)
    if addresses:
        builder = builder.add_extension(_alternatives(addresses), critical=False)
    return KeyPair(key, builder.sign(signer, hashes.SHA256()))


def load(key_pem: bytes, certificate_pem: bytes) -> KeyPair:
    """What `issue` has made. Raises ValueError."""
    key = serialization.load_pem_private_key(key_pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic curve key")
    return KeyPair(key, x509.load_pem_x509_certificate(certificate_pem))


def request(name: str, group: str, addresses: Sequence[str]) -> tuple[bytes, bytes]:
    """A new key, and a request to have it certified, both as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    builder = x509.CertificateSigningRequestBuilder().subject_name(_subject(name[:64], [group]))
    signed = builder.add_extension(_alternatives(addresses), False).sign(key, hashes.SHA256())
    return _pem(key), signed.public_bytes(serialization.Encoding.PEM)


def trust(context: ssl.SSLContext, pem: bytes) -> None:
    """Trust each certificate in `pem`, self-signed or not, as Kubernetes does."""
    context.load_verify_locations(cadata=pem.decode("ascii", "ignore"))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


@contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads keys only from files. This one can be read once, and is on no disk."""
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)
        os.write(writer, content)
        os.close(writer)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def _subject(name: str, groups: Sequence[str]) -> x509.Name:
    organizations = (x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups)
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternatives(addresses: Sequence[str]) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName(x509.IPAddress(ip_address(address)) for address in addresses)


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
