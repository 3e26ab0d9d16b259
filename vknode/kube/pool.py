"""A pool of connections to the API server, with kubectl's rules for TLS and proxies."""

import ssl
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from vknode import pki
from vknode.kube.library import RESTClientObject


@dataclass(frozen=True)
class TlsConfig:
    ca: bytes = field(repr=False)
    """Empty for the system's."""
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    server_name: str | None
    insecure: bool

    def context(self) -> ssl.SSLContext:
        """Raises OSError or ValueError for a certificate or a key that cannot be used."""
        context = _NamingContext(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name = self.server_name
        if self.insecure:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif self.ca:
            pki.trust(context, self.ca)
        else:
            context.load_default_certs()
        if self.certificate:
            with pki.as_file(self.certificate) as certificate, pki.as_file(self.key) as key:
                context.load_cert_chain(certificate, key, password="")
        return context


class _NamingContext(ssl.SSLContext):
    """Carries `tls-server-name` itself, since the SOCKS connector drops a request's."""

    server_name: str | None = None

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


class Pool(RESTClientObject):  # type: ignore[misc]
    """The library's transport. Its own constructor takes neither a TLS context nor a connector."""

    proxy_headers = server_hostname = None

    def __init__(self, tls: TlsConfig, proxy: str | None) -> None:
        connector: aiohttp.BaseConnector
        if proxy and proxy.lower().startswith("socks5"):
            from vknode.kube.socks import socks_connector

            connector, self.proxy = socks_connector(proxy, tls.context()), None
        else:
            connector, self.proxy = aiohttp.TCPConnector(limit=0, ssl=tls.context()), proxy
        self.pool_manager = aiohttp.ClientSession(connector=connector)
