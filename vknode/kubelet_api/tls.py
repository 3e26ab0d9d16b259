"""The server's certificate and the client CA, both of which can change while it runs.

The certificate comes from files, from the cluster's signer (`csr.py`), or else is self-signed. The
client CA, which vouches for the certificates of callers, comes from a file or from the cluster.

An SSL context cannot drop a CA, so each change builds a new one. The listeners keep the context
that they were given at the start, and that one switches each handshake over to the latest.
"""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import anyio

from vknode.errors import ConfigError, explain
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.system import clock, pki
from vknode.telemetry.failures import FailureLog

_PemPair: TypeAlias = tuple[bytes, bytes]
"""A pair is a certificate chain and then its key."""

_FILE_INTERVAL = 2
_CA_INTERVAL = 300
_SELF_SIGNED_INTERVAL = 180 * 24 * 3600
_COMMON_NAME_LIMIT = 64
# The API server publishes its client CA in this ConfigMap.
_CA_NAMESPACE = "kube-system"
_CA_CONFIG_MAP = "extension-apiserver-authentication"


@dataclass(frozen=True, kw_only=True)
class TlsOptions:
    """These options say where the server's certificate and the client CA come from."""

    cert_file: Path | None
    key_file: Path | None
    client_ca_file: Path | None
    rotate: bool
    """With this set, the certificate is requested from the cluster's signer."""

    def check(self) -> None:
        """Raise ConfigError unless each file that is named can be used."""
        try:
            pair = self.read_pair()
            if pair:
                _server_context(pair, client_ca=b"")
        except OSError as error:
            flags = "--tls-cert-file and --tls-private-key-file"
            raise ConfigError(f"{flags}: not a certificate with its key: {error}") from error
        try:
            if self.client_ca_file:
                trial_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                pki.trust(trial_context, self.client_ca_file.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"--client-ca-file {self.client_ca_file}: {error}") from error

    def read_pair(self) -> _PemPair | None:
        """Read the certificate and its key from their files, or return None if there are none."""
        if self.cert_file and self.key_file:
            return self.cert_file.read_bytes(), self.key_file.read_bytes()
        return None


class Tls:
    """This holds the server's current certificate and client CA. Listen with its `context`."""

    def __init__(self, options: TlsOptions, node: str, addresses: Sequence[str]) -> None:
        self._options = options
        self._node = node
        self._addresses = addresses
        self._pair = self._load_pair()
        self._client_ca = b""
        if options.client_ca_file:
            self._client_ca = options.client_ca_file.read_bytes()
        self.client_ca_attempted = anyio.Event()
        """This is set after the first attempt to load the client CA, even if that has failed."""
        self.context = _server_context(self._pair, self._client_ca)
        self._latest_context = self.context
        self.context.sni_callback = self._switch_to_latest

    def use(self, pair: _PemPair | None = None, ca: bytes = b"") -> None:
        """Use another certificate or another client CA for every handshake from now on.

        If what is given cannot be used, this raises OSError or ValueError and changes nothing.
        """
        pair = pair or self._pair
        ca = ca or self._client_ca
        if pair == self._pair and ca == self._client_ca:
            return
        self._latest_context = _server_context(pair, ca)
        self._pair = pair
        self._client_ca = ca

    async def reload_certificate(self) -> None:
        """Follow the certificate's files, or renew the self-signed certificate, until cancelled."""
        failures = FailureLog("certificate.reload")
        interval = _FILE_INTERVAL if self._options.cert_file else _SELF_SIGNED_INTERVAL
        while True:
            await clock.sleep_through_suspend(interval)
            try:
                self.use(self._load_pair())
                failures.succeeded()
            except OSError as error:
                failures.failed(explain(error))

    async def reload_client_ca(self, client: Client) -> None:
        """Follow the client CA, in its file or else in the cluster, until cancelled."""
        failures = FailureLog("client_ca.reload")
        file = self._options.client_ca_file
        while True:
            try:
                ca = file.read_bytes() if file else await _cluster_client_ca(client)
                self.use(ca=ca)
                failures.succeeded()
            except (ApiError, OSError, ValueError) as error:
                failures.failed(explain(error))
            self.client_ca_attempted.set()
            if file or failures.cause:
                await anyio.sleep(_FILE_INTERVAL)
            else:
                await anyio.sleep(_CA_INTERVAL)

    def _switch_to_latest(self, peer: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """Give a handshake the latest context. OpenSSL calls this whether or not a name is sent."""
        peer.context = self._latest_context

    def _load_pair(self) -> _PemPair:
        """Return the certificate and the key from the files, or else a new self-signed pair."""
        from_files = self._options.read_pair()
        if from_files:
            return from_files
        issued = pki.issue(self._node[:_COMMON_NAME_LIMIT], addresses=self._addresses)
        return issued.certificate_pem, issued.key_pem


async def _cluster_client_ca(client: Client) -> bytes:
    """Return the CA that the cluster publishes for client certificates, or else the server's CA.

    A node's identity may not read the published one, but the two are usually the same.
    """
    permission = {
        "verb": "get",
        "resource": "configmaps",
        "namespace": _CA_NAMESPACE,
        "name": _CA_CONFIG_MAP,
    }
    if await client.is_allowed(permission):
        path = f"/api/v1/namespaces/{_CA_NAMESPACE}/configmaps/{_CA_CONFIG_MAP}"
        config_map = await client.find(path) or {}
        published = config_map.get("data", {}).get("client-ca-file")
        if published:
            return str(published).encode()
    return client.server_ca()


def _server_context(pair: _PemPair, client_ca: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_OPTIONAL  # a caller may bring a token instead
    context.num_tickets = 0  # a resumed session would outlast its client's certificate
    context.options |= ssl.OP_NO_TICKET
    certificate, key = pair
    with pki.as_file(certificate) as certificate_file, pki.as_file(key) as key_file:
        # With no password at all, OpenSSL would prompt for that of an encrypted key.
        context.load_cert_chain(certificate_file, key_file, password="")
    if client_ca:
        pki.trust(context, client_ca)
    return context
