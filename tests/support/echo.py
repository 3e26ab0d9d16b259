"""A mock whose streams echo the first data that they receive."""

import anyio
from anyio.abc import ByteStream

from vknode import MockProvider


class _Once(ByteStream):
    def __init__(self):
        self._said, self._heard = [], anyio.Event()

    async def send(self, item):
        self._said.append(item)
        self._heard.set()

    async def receive(self, max_bytes=65536):
        await self._heard.wait()
        if not self._said:
            raise anyio.EndOfStream
        return self._said.pop()

    async def send_eof(self):
        pass

    aclose = send_eof


class Echo(MockProvider):
    async def exec(self, run, command, streams):
        if command == ["hang"]:
            await anyio.sleep_forever()
        await self.attach(run, streams)
        return 0

    async def attach(self, run, streams):
        await streams.stdout.send(await streams.stdin.receive())

    async def port_forward(self, run, port):
        if port != 7:
            raise ConnectionError("only 7 echoes")
        return _Once()
