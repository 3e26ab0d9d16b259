"""How a job's channel begins: the lines on the standard I/O of its `srun`. This does no I/O.

Slurm carries standard I/O in messages of 1 KiB, at a fifth of the speed of SSH. So the bridge
connects straight back to the login helper, as Slurm's own step daemon does to `srun`.

    bridge  vknode bridge ADDRESS     Slurm reaches `srun` at this address. Any text may come first.
    helper  PORT PROOF PROOF          It listens there. An empty line says that it cannot.
    bridge  direct, or stdio          The frames of `frames.py` follow, on TCP or right here.

Before its last line, the bridge connects and sends the first proof, and the helper answers with the
second. They are the halves of a random secret, which serves once and is never on a command line.
Like Slurm's standard I/O, the connection is not encrypted.

The two sides are `login/callback.py` and `job/bridge.py`, which has only Python itself.
"""

import socket
from typing import NamedTuple, Self

GREETING = b"vknode bridge "
DIRECT = b"direct"
STDIO = b"stdio"
PROOF_SIZE = 32

_SOCKET_BUFFER = 256 * 1024
_QUIET_TIME = 60
SOCKET_OPTIONS = (
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # Whatever waits in these buffers is ahead of every other stream's next frame.
    (socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER),
    (socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _QUIET_TIME),
)
"""Both ends of a direct connection have these."""


class Invitation(NamedTuple):
    """This tells the bridge where the helper listens, and how they know each other."""

    port: int
    bridge_proof: bytes
    helper_proof: bytes

    def encode(self) -> bytes:
        return f"{self.port} {self.bridge_proof.hex()} {self.helper_proof.hex()}".encode()

    @classmethod
    def decode(cls, line: bytes) -> Self:
        port, bridge_proof, helper_proof = line.decode().split()
        return cls(int(port), bytes.fromhex(bridge_proof), bytes.fromhex(helper_proof))
