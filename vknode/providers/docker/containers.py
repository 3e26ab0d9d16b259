"""The node's containers as the engine has them, and what an inspection says about one.

Nothing is remembered here: each answer comes from the engine, through `engine.py`.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import anyio

from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running, State
from vknode.providers.docker.engine import Engine, EngineError

# These are the statuses that Docker and podman give a container. In any other, it has ended.
_UNSTARTED = ("created", "configured", "initialized")
ALIVE = ("running", "paused", "stopping")

_WATCH_RETRY_DELAY = 1


class EngineContainers:
    """This creates, finds and removes one node's containers, which are those with its labels."""

    def __init__(self, engine: Engine, labels: Mapping[str, str]) -> None:
        self._engine = engine
        self._labels = labels
        self._filters = {"label": [f"{key}={value}" for key, value in labels.items()]}

    async def inspect(self, name: str) -> Any:
        """Return all that the engine knows of a container, or None if there is no such one."""
        return await self._engine.find(f"/containers/{name}/json")

    async def by_name(self) -> dict[str, Any]:
        """List the node's containers, ended ones too. An entry says less than an inspection."""
        filters = json.dumps(self._filters)
        entries = await self._engine.call("GET", "/containers/json", all="1", filters=filters)
        listed = {}
        for entry in entries:
            if entry.get("Names"):  # a dead container has no name
                name = entry["Names"][0].lstrip("/")
                listed[name] = entry
        return listed

    async def names_in_pod(self, pod_key: str) -> list[str]:
        """Return the names of a pod's containers, without its sandbox."""
        listed = await self.by_name()
        return [name for name in listed if name.startswith(f"{pod_key}-")]

    async def debuggers_of(self, pod_key: str, container_id: str) -> list[str]:
        """Return the names of the pod's containers that have joined one's PID namespace."""
        debuggers = []
        for name in await self.names_in_pod(pod_key):
            info = await self.inspect(name)
            if info and info["HostConfig"]["PidMode"] == f"container:{container_id}":
                debuggers.append(name)
        return debuggers

    async def create(self, run: Run, spec: Mapping[str, Any]) -> list[str]:
        """Create the container of a run, and return the engine's warnings about it."""
        assert run.manifest
        metadata = run.manifest["metadata"]
        labels = {
            **self._labels,
            "vknode/pod": f"{metadata['namespace']}/{metadata['name']}",
            **spec.get("Labels", {}),
        }
        body = {**spec, "Labels": labels}
        created = await self._engine.call("POST", "/containers/create", body, name=run.key)
        return created.get("Warnings") or []

    async def start(self, name: str) -> None:
        await self._engine.call("POST", f"/containers/{name}/start")

    async def signal(self, name: str, signal: str) -> None:
        """Send a signal to a container. It is no error if the container has ended."""
        try:
            await self._engine.call("POST", f"/containers/{name}/kill", signal=signal)
        except EngineError:
            info = await self.inspect(name)
            if is_running(info):
                raise

    async def delete(self, name: str) -> None:
        """Remove a container even if it runs, with the volumes that its image has declared."""
        await self._engine.call("DELETE", f"/containers/{name}", force="1", v="1")

    async def watch_exits(self, exited: Callable[[str], None]) -> None:
        """Call `exited` with the name of each container that exits, until this is cancelled.

        Errors are ignored, since polling finds any exit that is missed.
        """
        filters = json.dumps(self._filters | {"type": ["container"], "event": ["die"]})
        while True:
            with suppress(EngineError, LookupError, OSError, TypeError, ValueError):
                async with self._engine.stream("GET", "/events", filters=filters) as lines:
                    async for line in lines:
                        event = json.loads(line)
                        exited(event["Actor"]["Attributes"]["name"])
            await anyio.sleep(_WATCH_RETRY_DELAY)


def state_of(info: Any) -> State:
    """Return the state of an inspected container.

    One that was created but never started counts as Gone. The next `start` starts it.
    """
    if not info or is_unstarted(info):
        return Gone()
    state = info["State"]
    began = datetime.fromisoformat(state["StartedAt"])
    if state["Status"] in ALIVE:
        return Running(handle=info["Id"], started_at=began)
    code = state["ExitCode"]  # which is negative if the engine does not know it
    is_out_of_memory = state["OOMKilled"] and code != 0
    finished = datetime.fromisoformat(state["FinishedAt"])
    return Ended(
        handle=info["Id"],
        exit_code=code if code >= 0 else None,
        reason="OOMKilled" if is_out_of_memory else "",
        started_at=began,
        finished_at=max(began, finished),
    )


def is_unstarted(info: Any) -> bool:
    return info["State"]["Status"] in _UNSTARTED


def is_running(info: Any) -> bool:
    """Say whether a container exists and has a process, even one that is paused or stopping."""
    return isinstance(state_of(info), Running)


def is_on_host_network(sandbox: Any) -> bool:
    return bool(sandbox["HostConfig"]["NetworkMode"] == "host")


def addresses_of(sandbox: Any) -> list[str]:
    """Return the IPv4 and IPv6 addresses that an inspected sandbox has on its first network."""
    networks = sandbox["NetworkSettings"].get("Networks")
    if not networks:
        return []
    first = next(iter(networks.values()))
    addresses = (first.get("IPAddress"), first.get("GlobalIPv6Address"))
    return [address for address in addresses if address]
