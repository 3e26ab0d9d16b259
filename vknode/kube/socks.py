"""Connections through a SOCKS5 proxy.

Few agents have one, so `pool.py` imports this module, and with it aiohttp_socks, only when needed.
"""

import ssl
from typing import Any

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError


class _SocksConnector(ProxyConnector):
    """This connector reports a proxy's failure as an OSError, like any other failure to connect."""

    async def connect(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().connect(*arguments, **options)
        except (ProxyConnectionError, ProxyError, ProxyTimeoutError, EOFError) as error:
            raise ConnectionError(f"the SOCKS proxy: {error}") from error


def socks_connector(url: str, context: ssl.SSLContext) -> aiohttp.BaseConnector:
    """Return a connector whose proxy resolves the server's name, for `socks5` as for `socks5h`."""
    _, _, address = url.partition("://")
    return _SocksConnector.from_url(f"socks5://{address}", rdns=True, ssl=context, limit=0)
