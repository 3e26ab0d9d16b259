"""The server's certificate and the client CA, both of which can change while it runs."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from vknode import pki
from vknode.errors import ConfigError, explain
from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.telemetry.failures import FailureLog

_FILE_INTERVAL = 2
_CA_INTERVAL = 300
_SELF_SIGNED_INTERVAL = 180 * 24 * 3600
_AUTHENTICATION = {"namespace": "kube-system", "name": "extension-apiserver-authentication"}


@dataclass(frozen=True, kw_only=True)
class TlsOptions:
    cert_file: Path | None
    key_file: Path | None
    client_ca_file: Path | None
    rotate: bool

    def check(self) -> None:
        """Raises ConfigError."""
        try:
            if pair := self.read_pair():
                _context(pair, b"")
        except OSError as error:
            flags = "--tls-cert-file and --tls-private-key-file"
            raise ConfigError(f"{flags}: not a certificate with its key: {error}") from error
        try:
            if self.client_ca_file:
                pki.trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self.client_ca_file.read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(f"--client-ca-file {self.client_ca_file}: {error}") from error

    def read_pair(self) -> tuple[bytes, bytes] | None:
        if self.cert_file and self.key_file:
            return self.cert_file.read_bytes(), self.key_file.read_bytes()
        return None


class Tls:
    """A change builds a new SSL context, since one cannot drop a CA. Handshakes use the latest."""

    def __init__(self, options: TlsOptions, node: str, addresses: Sequence[str]) -> None:
        self._options = options
        self._node = node
        self._addresses = addresses
        self._pair = options.read_pair() or self._self_signed()
        self._ca = options.client_ca_file.read_bytes() if options.client_ca_file else b""
        self.client_ca_attempted = anyio.Event()
        self.context = self._latest = _context(self._pair, self._ca)
        self.context.sni_callback = lambda peer, *_: setattr(peer, "context", self._latest)

    def use(self, pair: tuple[bytes, bytes] | None = None, ca: bytes = b"") -> None:
        """Raises OSError or ValueError, and then changes nothing."""
        desired = pair or self._pair, ca or self._ca
        if desired != (self._pair, self._ca):
            self._latest = _context(*desired)
            self._pair, self._ca = desired

    async def reload_certificate(self) -> None:
        failures = FailureLog("certificate.reload")
        while True:
            await anyio.sleep(_FILE_INTERVAL if self._options.cert_file else _SELF_SIGNED_INTERVAL)
            try:
                self.use(self._options.read_pair() or self._self_signed())
                failures.succeeded()
            except OSError as error:
                failures.failed(explain(error))

    async def reload_client_ca(self, client: Client) -> None:
        failures, file = FailureLog("client_ca.reload"), self._options.client_ca_file
        while True:
            try:
                self.use(ca=file.read_bytes() if file else await self._cluster_client_ca(client))
                failures.succeeded()
            except (ApiError, OSError, ValueError) as error:
                failures.failed(explain(error))
            self.client_ca_attempted.set()
            await anyio.sleep(_FILE_INTERVAL if file or failures.cause else _CA_INTERVAL)

    async def _cluster_client_ca(self, client: Client) -> bytes:
        """A node identity may not read the cluster's client CA, which is usually the server's."""
        what = {"verb": "get", "resource": "configmaps", **_AUTHENTICATION}
        if await client.is_allowed(what):
            path = "/api/v1/namespaces/{namespace}/configmaps/{name}".format(**_AUTHENTICATION)
            if text := (await client.find(path) or {}).get("data", {}).get("client-ca-file"):
                return str(text).encode()
        return client.server_ca()

    def _self_signed(self) -> tuple[bytes, bytes]:
        pair = pki.issue(self._node[:64], addresses=self._addresses)
        return pair.certificate_pem, pair.key_pem


def _context(pair: tuple[bytes, bytes], ca: bytes) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_OPTIONAL
    context.num_tickets = 0  # a resumed session would outlast its client's certificate
    context.options |= ssl.OP_NO_TICKET
    with pki.as_file(pair[0]) as certificate, pki.as_file(pair[1]) as key:
        context.load_cert_chain(certificate, key, password="")
    if ca:
        pki.trust(context, ca)
    return context
