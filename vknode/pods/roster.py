"""This module keeps the names of the nodes that an agent has served, for the agents after it.

A run's key holds only a hash of its node's name. Once the Node is deleted, nothing else could tell
its runs from those of another cluster that uses the same back end. With the roster, `orphans.py`
can still remove them. The roster is an annotation on a Lease in `kube-node-lease`, since the agent
may write those anyway. It is no heartbeat.
"""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress

import anyio

from vknode.concurrency.backoff import Backoff
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.contract.run import Run, node_prefix, parse_key
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, Conflict
from vknode.kube.objects import Object, annotations_of, is_terminal, with_annotations
from vknode.telemetry.failures import FailureLog

_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_ANNOTATION = "vknode/nodes"
_BATCHING = 0.2  # the pause after a write, so that nodes which come together share the next one
_FLUSH_DEADLINE = 1
_FORGET_AFTER = 60  # a back end may be slow to list a node's last run
_FIRST_RETRY_DELAY = 1
_LONGEST_RETRY_DELAY = 60


class Roster:
    """This is one agent's view of the roster, which all agents with the same settings share."""

    def __init__(self, client: Client, name: str, owner: str, served: Collection[str]) -> None:
        """`served` is a live view of the nodes whose pods are worked on."""
        self._client = client
        self._name = name
        self._path = f"{_LEASES}/{name}"
        self._owner = owner
        self._served = served
        self._stored: set[str] = set()
        self._unwritten: set[str] = set()
        self._idle_since: dict[str, float] = {}  # by earlier node that has no run
        self._writing = anyio.Lock()

    def enrol(self, node: str) -> None:
        """Have a node written soon, even if it is no longer served by then."""
        if node not in self._stored:
            self._unwritten.add(node)

    async def flush(self) -> None:
        """Try briefly to write the newest nodes, before the agent stops."""
        if self._unwritten:
            with anyio.move_on_after(_FLUSH_DEADLINE), suppress(ApiError):
                await self._update(forget=())

    async def enrol_forever(self, taken: Notifier) -> None:
        """Add each node as soon as it is served. `taken` is notified of a new one."""
        failures = FailureLog("roster.write", lease=self._name)
        backoff = Backoff(_FIRST_RETRY_DELAY, _LONGEST_RETRY_DELAY)
        changes = Changes(taken)
        while True:
            try:
                if self._unwritten or not self._stored.issuperset(self._served):
                    await self._update(forget=())
            except ApiError as error:
                failures.failed(str(error))
                await anyio.sleep(backoff.delay())
                continue
            failures.succeeded()
            backoff.reset()
            await anyio.sleep(_BATCHING)
            await changes.wait()

    async def departed(self, found: Iterable[Run]) -> list[str]:
        """Return the earlier nodes that have runs among `found`, but no Node and no live pod.

        Earlier nodes that have had no run for a while are forgotten. Raises ApiError.
        """
        prefixes = _node_prefixes(found)
        now = anyio.current_time()
        await self._update(forget=())
        earlier = self._stored.difference(self._served)
        with_runs = {name for name in earlier if node_prefix(self._owner, name) in prefixes}
        await self._forget_long_idle(earlier - with_runs, now)
        return [name for name in with_runs if await self._is_gone(name)]

    async def _forget_long_idle(self, idle: set[str], now: float) -> None:
        """Note that these nodes have no run now, and drop those that have long had none."""
        self._idle_since = {name: self._idle_since.get(name, now) for name in idle}
        expired = [name for name, since in self._idle_since.items() if now >= since + _FORGET_AFTER]
        if expired:
            await self._update(forget=expired)

    async def _is_gone(self, node: str) -> bool:
        """Say whether a node has neither a Node nor a live pod.

        Pods outlive their Node for a minute, and carry on if it is created again meanwhile.
        """
        nodes = await self._client.get("/api/v1/nodes", {"fieldSelector": f"metadata.name={node}"})
        if nodes["items"]:
            return False
        pods = await self._client.get("/api/v1/pods", {"fieldSelector": f"spec.nodeName={node}"})
        manifests = pods["items"] or ()
        return all(_is_over(manifest) for manifest in manifests)

    async def _update(self, *, forget: Collection[str]) -> None:
        """Read the roster, add our nodes, and take out `forget`. Raises ApiError."""
        async with self._writing:
            while True:
                with suppress(Conflict):  # another agent with the same settings has just written
                    await self._read_and_write(forget)
                    return
                await anyio.sleep(_BATCHING)

    async def _read_and_write(self, forget: Collection[str]) -> None:
        lease = await self._client.find(self._path)
        stored = names_in(lease) if lease else set()
        wanted = stored.difference(forget).union(self._served, self._unwritten)
        if wanted != stored:
            await self._write(lease, wanted)
        self._stored = wanted
        self._unwritten -= wanted

    async def _write(self, lease: Object | None, names: set[str]) -> None:
        record = json.dumps({"version": 1, "names": sorted(names)}, separators=(",", ":"))
        base = lease or {"metadata": {"name": self._name}}
        changed = with_annotations(base, annotations_of(base) | {_ANNOTATION: record})
        if lease:
            await self._client.replace(self._path, changed)
        else:
            await self._client.create(_LEASES, changed)


def names_in(lease: Object) -> set[str]:
    """Return the nodes on a roster. An unreadable one names none, and so has nothing removed."""
    try:
        record = json.loads(annotations_of(lease)[_ANNOTATION])
        return {str(name) for name in record["names"]}
    except (ValueError, LookupError, TypeError):
        return set()


def _node_prefixes(runs: Iterable[Run]) -> set[str]:
    """Return the part of each run's key that stands for its node."""
    keys = (parse_key(run.key) for run in runs)
    return {parts.node_prefix for parts in keys if parts}


def _is_over(manifest: Object) -> bool:
    return is_terminal(manifest) or "deletionTimestamp" in manifest["metadata"]
