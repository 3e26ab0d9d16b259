"""A TCP proxy in front of the API server, for faults of the network."""

import asyncio
import threading
from contextlib import suppress

from tests.support.api import edited, port_of


class Proxy:
    def __init__(self, kubeconfig, copy):
        self._upstream = port_of(kubeconfig)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._writers = set()
        self._silenced = set()
        self.refusing = False
        self._server = self._call(asyncio.start_server(self._serve, "127.0.0.1", 0))
        server = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.kubeconfig = edited(kubeconfig, copy, server=server)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def silence(self):
        """Swallow all traffic of the open connections, as a firewall that forgot them would."""
        self._silenced |= self._writers

    def cut(self):
        """Reset every connection, and refuse new ones until `heal`."""
        self.refusing = True
        self._call(self._abort())

    def heal(self):
        self.refusing = False

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(10)

    async def _abort(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _close(self):
        self._server.close()
        await self._abort()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)

    async def _serve(self, reader, writer):
        with suppress(OSError):
            upstream_reader, upstream = await asyncio.open_connection("127.0.0.1", self._upstream)
            self._writers |= {writer, upstream}
            if not self.refusing:
                await asyncio.gather(
                    self._pump(reader, upstream), self._pump(upstream_reader, writer)
                )
            self._writers -= {writer, upstream}
            upstream.transport.abort()
        writer.transport.abort()

    async def _pump(self, reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if writer not in self._silenced:
            writer.close()
