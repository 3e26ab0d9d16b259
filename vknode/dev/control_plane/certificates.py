"""The keys, certificates and kubeconfigs in a control plane's directory.

Each pair is `NAME.key` and `NAME.crt`. Four are self-signed, and last as long as the directory:

ca           signs the API server's certificate and those of all its clients
etcd         is etcd's own, and that of its only client, the API server
front-proxy  is what the API server shows to an aggregated API
tokens       signs the tokens of service accounts

The CA signs two more anew for each run: `server` for the API server, and `client` for its calls to
kubelets and for our own calls to it. `flags.py` hands the files to the components.
"""

import base64
import json
import ssl
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from vknode.dev.control_plane.ports import LOOPBACK
from vknode.errors import FatalError
from vknode.system import pki
from vknode.system.files import write_atomically

CONTROL_PLANE_USER = "control-plane"
MASTERS = ("system:masters",)
"""A user in these groups may do anything."""
STAND_IN_SERVICE = {"namespace": "kube-system", "name": "vknode-stand-in"}
"""The API server calls `dev/stand_in.py` by this Service, which shows the pair `server` too."""

_LIFETIME = timedelta(days=3650)  # since nothing renews those of a kept cluster


def write_keys(directory: Path, service_address: str, cluster_domain: str) -> pki.KeyPair:
    """Write all the pairs that a run needs, and return the CA.

    Pods call the API server at `service_address`, or by the names of the Service `kubernetes`.
    """
    ca = _lasting_pair(directory, "ca", subject="vknode-dev")
    for name in ("etcd", "front-proxy", "tokens"):
        _lasting_pair(directory, name, subject=name)
    hosts = [
        "kubernetes",
        "kubernetes.default",
        "kubernetes.default.svc",
        f"kubernetes.default.svc.{cluster_domain}",
        "{name}.{namespace}.svc".format_map(STAND_IN_SERVICE),
    ]
    addresses = [LOOPBACK, service_address]
    server = pki.issue("kube-apiserver", issuer=ca, addresses=addresses, hosts=hosts)
    write_pair(directory, "server", server)
    client = pki.issue(CONTROL_PLANE_USER, issuer=ca, groups=MASTERS)
    write_pair(directory, "client", client)
    return ca


def write_pair(directory: Path, name: str, pair: pki.KeyPair) -> None:
    """Write `NAME.key` and then `NAME.crt`, so that no certificate is ever without its key."""
    write_private(directory / f"{name}.key", pair.key_pem)
    write_private(directory / f"{name}.crt", pair.certificate_pem)


def write_kubeconfig(
    path: Path, name: str, server: str, ca: pki.KeyPair, user: str, groups: Sequence[str]
) -> None:
    """Issue a certificate for a user, and write a kubeconfig that needs no other file.

    Its context and its cluster have this `name`.
    """
    pair = pki.issue(user, issuer=ca, groups=groups, lifetime=_LIFETIME)
    cluster = {
        "server": server,
        "certificate-authority-data": _encoded(ca.certificate_pem),
    }
    credentials = {
        "client-certificate-data": _encoded(pair.certificate_pem),
        "client-key-data": _encoded(pair.key_pem),
    }
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "contexts": [{"name": name, "context": {"cluster": name, "user": f"{user}@{name}"}}],
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": f"{user}@{name}", "user": credentials}],
    }
    write_private(path, json.dumps(config).encode())


def client_context(directory: Path) -> ssl.SSLContext:
    """Return the TLS settings with which we call the API server, as the control plane's user."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(directory / "ca.crt")
    tls.load_cert_chain(directory / "client.crt", directory / "client.key")
    return tls


def write_private(path: Path, content: bytes) -> None:
    """Write a file that no other user of this machine may read. A full disk leaves no half."""
    try:
        write_atomically(path, content)
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from error


def _lasting_pair(directory: Path, name: str, subject: str) -> pki.KeyPair:
    """Return the self-signed pair that an earlier run has left, or else write a new one."""
    key = directory / f"{name}.key"
    certificate = directory / f"{name}.crt"
    if not certificate.exists():
        pair = pki.issue(subject, addresses=[LOOPBACK], lifetime=_LIFETIME)
        write_pair(directory, name, pair)
    try:
        return pki.load(key.read_bytes(), certificate.read_bytes())
    except (OSError, ValueError) as error:
        raise FatalError(f"cannot read {key} and its certificate: {error}") from error


def _encoded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
