"""The proxy through which the API server reaches into the cluster.

The API server is told to send `CONNECT HOST:PORT` to our Unix socket for each connection to a
Service, a pod or a kubelet. So it never dials the host's networks for a made-up address. It repeats
the status line of a refusal in its own error, which is how the cause gets to the user.
"""

from functools import partial
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteStream

from vknode.errors import explain
from vknode.services.relay import Dial
from vknode.services.splice import relayed, splice

_HEAD_LIMIT = 4096
_DEADLINE = 30


async def serve(path: Path, dial: Dial, *, task_status: TaskStatus[None]) -> None:
    """Serve the API server at this socket until cancelled."""
    async with await anyio.create_unix_listener(path, mode=0o600) as listener:
        task_status.started()
        await listener.serve(partial(_tunnel, dial))


async def _tunnel(dial: Dial, caller: SocketStream) -> None:
    async with relayed(caller):
        buffered = BufferedByteStream(caller)
        try:
            peer = await _dial_as_asked(buffered, dial)
        except (anyio.IncompleteRead, anyio.DelimiterNotFound):
            return
        except (OSError, ValueError) as error:
            cause = " ".join(explain(error).split())
            await caller.send(f"HTTP/1.1 502 {cause}\r\nContent-Length: 0\r\n\r\n".encode())
            return
        async with relayed(peer):
            await caller.send(b"HTTP/1.1 200 OK\r\n\r\n")
            await splice(buffered, peer)


async def _dial_as_asked(caller: BufferedByteStream, dial: Dial) -> ByteStream:
    with anyio.fail_after(_DEADLINE):
        head = await caller.receive_until(b"\r\n\r\n", _HEAD_LIMIT)
        _, target, _ = head.decode().split(" ", maxsplit=2)
        host, _, port = target.rpartition(":")
        return await dial(host.strip("[]"), int(port))
