"""Measuring and emptying volumes in which a container has made directories as another user.

An agent that is not root may neither read nor remove those. So the engine does it, in a short-lived
container that has only that volume, and no network. That container is labelled and removed like
the relays of `forwarding.py`.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

import anyio

from vknode.contract.run import Run
from vknode.providers.docker.engine import STDOUT, Engine, frames
from vknode.providers.docker.forwarding import RELAY_LABEL, remove_relay

_INSIDE = "/volume"
_SIZE_KEPT_FOR = 30


class _KeptSize(NamedTuple):
    """This is a volume's size in bytes, and the time until which it need not be measured again."""

    size: int
    until: float


class LockedVolumes:
    """This has the engine do to a volume what the agent may not. `image` gets the relay image."""

    def __init__(self, engine: Engine, image: Callable[[Run], Awaitable[str]]) -> None:
        self._engine = engine
        self._image = image
        self._sizes: dict[Path, _KeptSize] = {}

    async def measure(self, run: Run, path: Path) -> int:
        """Return the bytes in a volume. A container is dear, so the figure may be a little old."""
        now = anyio.current_time()
        self._sizes = {volume: kept for volume, kept in self._sizes.items() if kept.until > now}
        if path not in self._sizes:
            output = await self._run(run, path, ["du", "-skx", _INSIDE], writes=False)
            kibibytes = int(output.split()[0])
            self._sizes[path] = _KeptSize(1024 * kibibytes, until=now + _SIZE_KEPT_FOR)
        return self._sizes[path].size

    async def empty(self, run: Run, path: Path) -> None:
        """Remove all that is in a directory. The directory stays, since it is a mount point."""
        await self._run(run, path, ["rm", "-rf", _INSIDE], writes=True)

    async def _run(self, run: Run, path: Path, command: list[str], *, writes: bool) -> bytes:
        """Run a command as root in a container that has a volume, and return its output."""
        image = await self._image(run)
        spec = _helper_spec(run, image, path, command, writes=writes)
        created = await self._engine.call("POST", "/containers/create", spec)
        helper = created["Id"]
        try:
            attached = self._engine.hijack(f"/containers/{helper}/attach", stream="1", stdout="1")
            async with attached as connection:
                await self._engine.call("POST", f"/containers/{helper}/start")
                pieces = frames(connection.receive_exactly)
                return b"".join([data async for stream, data in pieces if stream == STDOUT])
        finally:
            await remove_relay(self._engine, helper)


def _helper_spec(
    run: Run, image: str, path: Path, command: list[str], *, writes: bool
) -> dict[str, Any]:
    mount = {
        "Type": "bind",
        "Source": str(path),
        "Target": _INSIDE,
        "ReadOnly": not writes,
        "BindOptions": {"NonRecursive": True},
    }
    return {
        "Image": image,
        "Entrypoint": command,
        "User": "0:0",
        "Labels": {RELAY_LABEL: run.pod_key},  # so that it goes with the pod in any case
        "AttachStdout": True,
        "HostConfig": {
            "Mounts": [mount],
            "NetworkMode": "none",
            "CapDrop": ["ALL"],
            "CapAdd": ["DAC_OVERRIDE", "FOWNER"],
            "ReadonlyRootfs": True,
            "LogConfig": {"Type": "none"},
        },
    }
