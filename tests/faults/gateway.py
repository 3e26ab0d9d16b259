"""An HTTPS proxy in front of the API server, which can refuse, lose answers, stall and cut."""

import asyncio
import ssl
import threading
from contextlib import suppress

import aiohttp
from aiohttp import web

from tests.benchmarks.wire import session


class Gateway:
    """It speaks to the server as an administrator, for callers that have its current `token`."""

    def __init__(self, kubeconfig, random):
        self.token, self.fault = "first", None
        self._random, self._transports, self._stalled = random, set(), set()
        self._started, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(kubeconfig)])

    def __enter__(self):
        self._thread.start()
        assert self._started.wait(30)
        return self

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()

    def stall(self):
        """The open connections go silent for good."""
        self._stalled |= self._transports

    def cut(self):
        for transport in list(self._transports):
            self._loop.call_soon_threadsafe(transport.abort)

    async def _serve(self, kubeconfig):
        self._loop = asyncio.get_running_loop()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*map(kubeconfig.with_name, ("server.crt", "server.key")))
        async with session(kubeconfig) as self._client:
            server = web.Server(self._handle, handler_cancellation=True, access_log=None)
            runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            self.port = runner.addresses[0][1]
            self._started.set()
            while not self._stopping:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            await runner.cleanup()

    async def _handle(self, request):
        transport = request.transport
        self._transports.add(transport)
        await self._pass(transport)
        fault = self.fault if self._random.random() < 0.5 else None
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.Response(status=401)
        if fault in (429, 500):
            return web.Response(status=fault, headers={"Retry-After": "1"} if fault == 429 else {})
        response, body = web.StreamResponse(), await request.read()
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
                    await self._pass(transport)
                    await response.write(data)
                return response
        transport.abort()
        return response

    async def _pass(self, transport):
        if transport in self._stalled:
            await asyncio.Future()
