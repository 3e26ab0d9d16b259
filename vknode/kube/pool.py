"""A pool of connections to the API server, with kubectl's rules for TLS and proxies.

A pool's settings never change. To reconnect, or to use a new certificate, `client.py` replaces its
whole pool. The pool sets no limit on its connections, since the client limits its own requests.
"""

import ssl
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from vknode.kube.library import RESTClientObject
from vknode.system import pki


@dataclass(frozen=True)
class TlsConfig:
    """These are a client's TLS settings. Certificates and the key are PEM, or empty if absent."""

    ca: bytes = field(repr=False)
    """Without a CA of its own, the client trusts those of the system."""
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    server_name: str | None
    insecure: bool

    def context(self) -> ssl.SSLContext:
        """Build an SSL context, or raise OSError or ValueError for a bad certificate or key."""
        context = _NamingContext(ssl.PROTOCOL_TLS_CLIENT)
        context.server_name = self.server_name
        if self.insecure:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.ca:
            pki.trust(context, self.ca)
        else:
            context.load_default_certs()
        if self.certificate:
            with pki.as_file(self.certificate) as certificate, pki.as_file(self.key) as key:
                # With no password at all, OpenSSL would prompt for that of an encrypted key.
                context.load_cert_chain(certificate, key, password="")
        return context


class _NamingContext(ssl.SSLContext):
    """This context applies `tls-server-name` itself, as the SOCKS connector drops a request's."""

    server_name: str | None = None

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self.server_name:
            options["server_hostname"] = self.server_name
        return super().wrap_bio(*arguments, **options)


class Pool(RESTClientObject):  # type: ignore[misc]
    """A pool is kubernetes_asyncio's transport, over an aiohttp session that we set up.

    The library's constructor takes neither a TLS context nor a connector, so it is not called. This
    class sets the attributes that the library's `request` reads.
    """

    proxy_headers = None
    server_hostname = None

    def __init__(self, tls: TlsConfig, proxy: str | None) -> None:
        connector: aiohttp.BaseConnector
        if proxy and proxy.lower().startswith("socks5"):
            from vknode.kube.socks import socks_connector

            connector = socks_connector(proxy, tls.context())
            self.proxy = None  # a request names only an HTTP proxy
        else:
            connector = aiohttp.TCPConnector(limit=0, ssl=tls.context())
            self.proxy = proxy
        self.pool_manager = aiohttp.ClientSession(connector=connector)
