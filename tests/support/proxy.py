"""This is the one proxy that tests put in front of the API server. It adds faults of the network.

It passes bytes and does not read them. The subclasses in `tests.support.relays` first speak a proxy
protocol, and the one in `tests.support.gateway` adds faults of HTTP.
"""

import asyncio
import threading
from contextlib import suppress

from tests.support.api import edited, port_of

_TIMEOUT = 10


class Proxy:
    """This carries connections from its `port` to another port of 127.0.0.1, in its own thread.

    It serves from when it is made until `close`, or the end of a `with` block.
    """

    def __init__(self, upstream_port, *, tls=None):
        self._upstream_port = upstream_port
        self._writers = set()
        self._silenced = set()
        self._refusing = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._call(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        self.port = self._server.sockets[0].getsockname()[1]

    @classmethod
    def for_kubeconfig(cls, kubeconfig, copy):
        """Return a proxy to that server. Its `kubeconfig`, written to `copy`, goes through it."""
        proxy = cls(port_of(kubeconfig))
        proxy.kubeconfig = edited(kubeconfig, copy, server=f"https://127.0.0.1:{proxy.port}")
        return proxy

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def silence(self):
        """Swallow all traffic of the open connections, as a firewall that forgot them would."""
        self._silenced |= self._writers

    def reset(self):
        """Reset every open connection."""
        self._call(self._abort())

    def cut(self):
        """Reset every open connection, and refuse new ones until `heal`."""
        self._refusing = True
        self.reset()

    def heal(self):
        self._refusing = False

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(_TIMEOUT)

    async def _abort(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _close(self):
        self._server.close()
        await self._abort()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        if others:
            await asyncio.wait(others, timeout=_TIMEOUT / 2)

    async def _connect(self, reader, writer):
        """Return the reader and the writer of the upstream connection for a new client."""
        return await asyncio.open_connection("127.0.0.1", self._upstream_port)

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with suppress(OSError, EOFError):
            answers, upstream = await self._connect(reader, writer)
            self._writers.add(upstream)
            if not self._refusing:
                await asyncio.gather(self._pump(reader, upstream), self._pump(answers, writer))
            self._writers.remove(upstream)
            upstream.transport.abort()
        self._writers.remove(writer)
        writer.transport.abort()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.close()
