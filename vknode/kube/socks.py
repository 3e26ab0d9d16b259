"""Connections through a SOCKS5 proxy. Import it only when there is one."""

import ssl
from typing import Any

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError


class _Connector(ProxyConnector):
    async def connect(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().connect(*arguments, **options)
        except (ProxyConnectionError, ProxyError, ProxyTimeoutError, EOFError) as error:
            raise ConnectionError(f"the SOCKS proxy: {error}") from error


def socks_connector(url: str, context: ssl.SSLContext) -> aiohttp.BaseConnector:
    """The proxy resolves the server's name, for `socks5` and `socks5h` alike."""
    address = url.partition("://")[2]
    return _Connector.from_url(f"socks5://{address}", rdns=True, ssl=context, limit=0)
