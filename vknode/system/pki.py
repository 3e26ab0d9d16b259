"""Making keys and certificates, and handing them to `ssl`.

All keys are on the curve P-256. The local control plane issues its own certificates here, and the
kubelet API either signs its own or asks the cluster with `request`.
"""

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
_CLOCK_SKEW = timedelta(hours=1)
_COMMON_NAME_LIMIT = 64
_USAGE_OF_A_CA = x509.KeyUsage(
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
    """This is a private key with its certificate."""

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
    hosts: Sequence[str] = (),
    lifetime: timedelta = _YEAR,
) -> KeyPair:
    """Make a new key, with a certificate that suits both a client and a server.

    With no issuer, it is a self-signed CA. Kubernetes reads `name` and `groups` as a user and its
    groups. A server needs its IP `addresses`, or the DNS names in `hosts`.
    """
    key = _new_key()
    subject = _subject(name, groups)
    is_ca = issuer is None
    signing_key = issuer.key if issuer else key
    issuer_name = issuer.certificate.subject if issuer else subject
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer_name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
    )

    # Python 3.13 verifies strictly by default, and then demands these.
    subject_id = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key())
    builder = builder.add_extension(subject_id, critical=False)
    builder = builder.add_extension(issuer_id, critical=False)
    if is_ca:
        builder = builder.add_extension(_USAGE_OF_A_CA, critical=True)

    if addresses or hosts:
        builder = builder.add_extension(_alternative_names(addresses, hosts), critical=False)
    return KeyPair(key, builder.sign(signing_key, hashes.SHA256()))


def load(key_pem: bytes, certificate_pem: bytes) -> KeyPair:
    """Read a pair that `issue` has made. Raises ValueError for anything else."""
    key = serialization.load_pem_private_key(key_pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic curve key")
    return KeyPair(key, x509.load_pem_x509_certificate(certificate_pem))


def request(name: str, group: str, addresses: Sequence[str]) -> tuple[bytes, bytes]:
    """Return a new key and a request to have it certified, both as PEM."""
    key = _new_key()
    signed = (
        x509.CertificateSigningRequestBuilder()
        .subject_name(_subject(name[:_COMMON_NAME_LIMIT], [group]))
        .add_extension(_alternative_names(addresses), critical=False)
        .sign(key, hashes.SHA256())
    )
    return _pem(key), signed.public_bytes(serialization.Encoding.PEM)


def trust(context: ssl.SSLContext, pem: bytes) -> None:
    """Trust each certificate in `pem`, self-signed or not, as Kubernetes does."""
    text = pem.decode("ascii", "ignore")  # a bundle's comments may be in any encoding
    context.load_verify_locations(cadata=text)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN


@contextmanager
def as_file(content: bytes) -> Iterator[str]:
    """Give a path from which the content can be read once, and that is on no disk.

    This is for `ssl`, which reads keys only from files.
    """
    reader, writer = os.pipe()
    try:
        os.set_blocking(writer, False)  # nobody reads yet, so a full pipe would block for ever
        os.write(writer, content)
        os.close(writer)
        yield f"/dev/fd/{reader}"
    finally:
        os.close(reader)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _subject(name: str, groups: Sequence[str]) -> x509.Name:
    organizations = (x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups)
    return x509.Name([*organizations, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_names(
    addresses: Sequence[str], hosts: Sequence[str] = ()
) -> x509.SubjectAlternativeName:
    by_address = [x509.IPAddress(ip_address(address)) for address in addresses]
    return x509.SubjectAlternativeName([*by_address, *map(x509.DNSName, hosts)])


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
