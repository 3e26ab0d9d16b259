"""This adds faults of HTTP to the proxy: refusals, lost answers and expired tokens."""

import ssl
from contextlib import AsyncExitStack, suppress

import aiohttp
from aiohttp import web

from tests.support.proxy import Proxy
from tests.support.wire import session


class Gateway(Proxy):
    """This proxy leads to an HTTPS server of its own, which repeats requests to the API server.

    It does so as an administrator, for callers that have its current `token`. While `fault` is 429,
    500 or `lost answers`, that happens to half of the requests.
    """

    def __init__(self, kubeconfig, random):
        super().__init__(upstream_port=None)
        self.token = "first"
        self.fault = None
        self._random = random
        self._resources = AsyncExitStack()
        self._upstream_port = self._call(self._start_https(kubeconfig))

    async def _start_https(self, kubeconfig):
        """Start the HTTPS server, and return its port."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(kubeconfig.with_name("server.crt"), kubeconfig.with_name("server.key"))
        self._client = await self._resources.enter_async_context(session(kubeconfig))
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        self._resources.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner.addresses[0][1]

    async def _close(self):
        await self._resources.aclose()
        await super()._close()

    async def _handle(self, request):
        transport = request.transport
        fault = self.fault if self._random.random() < 0.5 else None
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        if fault == 429:
            return web.Response(status=429, headers={"Retry-After": "1"})
        if fault == 500:
            return web.Response(status=500)
        response = web.StreamResponse()
        body = await request.read()
        kind = {"Content-Type": request.content_type} if body else {}
        with suppress(aiohttp.ClientError, OSError):
            async with self._client.request(
                request.method, request.rel_url, data=body or None, headers=kind
            ) as answer:
                if fault == "lost answers":
                    return web.Response(status=500)
                response.set_status(answer.status)
                response.content_type = answer.content_type
                await response.prepare(request)
                async for data in answer.content.iter_any():
                    await response.write(data)
                return response
        transport.abort()
        return response
