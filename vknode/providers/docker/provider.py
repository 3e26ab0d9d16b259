"""The docker provider, which runs each container of a pod as a container of the engine.

A container is named by its run's key, and labelled with its cluster and node. So the engine holds
all that the next agent needs in order to carry on. As on a kubelet, a pod also has a sandbox: a
pause container, named by the pod's key, which holds the network that the others join.

In this package, `info` is the engine's answer when a container is inspected, or None if there is
no such container. `containers.py` gets and reads those answers.
"""

import hashlib
import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import psutil
from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from vknode.containers.checks import check_memory_is_above_usage
from vknode.containers.line_ends import without_carriage_returns
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import Ended, Gone, Present, RetryLater, Running, Sandbox, State
from vknode.providers.docker import forwarding, images, sessions, specs, usage
from vknode.providers.docker.accounts import UserResolver
from vknode.providers.docker.admission import unsupported_features
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.containers import (
    ALIVE,
    EngineContainers,
    addresses_of,
    is_on_host_network,
    is_running,
    is_unstarted,
    state_of,
)
from vknode.providers.docker.engine import Engine, EngineError, EngineFacts
from vknode.providers.docker.locked import LockedVolumes
from vknode.providers.docker.logs import log_config, read_log
from vknode.providers.docker.mounts import bind_mounts
from vknode.providers.docker.pulls import Puller
from vknode.providers.docker.security import confinement, security_context
from vknode.providers.docker.sub_paths import SubPathGuard

_COULD_NOT_START = 128
"""A kubelet shows this exit code for a container whose process could not be started."""
_ABOUT_THE_NETWORK = "forwarding is disabled"
"""Docker gives this warning for any container that joins another's network, even the host's."""


class DockerProvider(ContainerRuntime):
    """This runtime runs the containers of one node on a Docker or podman engine."""

    Config = DockerConfig
    volume_kinds = (
        "configMap",
        "downwardAPI",
        "emptyDir",
        "ephemeral",
        "hostPath",
        "persistentVolumeClaim",
        "projected",
        "secret",
    )
    enforces_capacity = True
    local_volumes = True
    settling_time = 0
    single_node = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: DockerConfig = context.config
        self._labels = {"vknode/cluster": context.owner, "vknode/node": context.node_names[0]}
        self._facts = EngineFacts()
        self._image_ids: dict[str, str] = {}  # by the id of each container that has been reported
        self._kill_at: dict[str, float] = {}  # by the key of each run whose sandbox has died
        self._killed_for_memory: set[str] = set()  # the ids of containers

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._engine = Engine(self._config.host)
        self._containers = EngineContainers(self._engine, self._labels)
        node_hash = hashlib.sha256(json.dumps(self._labels).encode()).hexdigest()[:10]
        self._users = UserResolver(self._engine, scratch_name=f"vknode-accounts-{node_hash}")
        self._puller = Puller(self._engine, self.context)
        self._locked = LockedVolumes(self._engine, self._relay_image)
        is_limited = self._host_roots() is not None
        self._sub_paths = SubPathGuard(self._engine, self._containers, guards_host_paths=is_limited)
        async with aclosing(self._engine), anyio.create_task_group() as tasks:
            tasks.start_soon(self._containers.watch_exits, self.context.changed)
            yield
            tasks.cancel_scope.cancel()

    # The node

    async def ping(self) -> None:
        await self._engine.ping()
        pid = await self._engine.pid()
        if pid != self._facts.pid:  # this is the first ping, or the engine has restarted
            self._facts = await self._engine.describe(pid)
            self.mounter_pid = pid

    async def describe_node(self, name: str) -> NodeDescription:
        host = await self._engine.call("GET", "/info")
        disk = await run_sync(psutil.disk_usage, str(self.context.state_dir))
        capacity = {
            "cpu": str(host["NCPU"]),
            "memory": f"{host['MemTotal'] // 1024}Ki",
            "ephemeral-storage": f"{disk.total // 1024}Ki",
        }
        self.disks = usage.engine_disks(host)
        return NodeDescription(capacity=capacity, architecture=host["Architecture"])

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        has_apparmor = self._facts.has_apparmor
        unsupported = unsupported_features(manifest, self._config, has_apparmor=has_apparmor)
        each_once = dict.fromkeys(unsupported)
        return "; ".join(each_once) or None

    # Sandboxes

    async def open_sandbox(self, run: Run) -> Sandbox:
        info = await self._containers.inspect(run.key)
        if not info or not info["State"]["Running"]:
            try:
                info = await self._start_sandbox(run, exists=bool(info))
            except (EngineError, ValueError) as error:
                raise RetryLater(str(error), reason="FailedCreatePodSandBox") from error
        addresses = self.context.node_addresses if is_on_host_network(info) else addresses_of(info)
        started_at = datetime.fromisoformat(info["State"]["StartedAt"])
        return Sandbox(addresses=addresses, started_at=started_at)

    async def close_sandbox(self, run: Run) -> None:
        await self.stop(run, 0)

    async def remove_sandbox(self, run: Run) -> None:
        await forwarding.remove_relays(self._engine, run.key)
        await self.remove(run)

    async def _start_sandbox(self, run: Run, *, exists: bool) -> Any:
        """Start a pod's sandbox, for the first time or after it has died, and inspect it."""
        assert run.manifest
        if exists:
            # A container that still runs would stay behind in the old network.
            for name in await self._containers.names_in_pod(run.key):
                await self._containers.signal(name, "KILL")
        else:
            image = self._config.pause_image
            domain = self.context.cluster_domain
            spec = specs.sandbox_spec(run.manifest, image, self._config.network, domain)
            await self._pull_own_image(run, "pauseImage", image)
            await self._create(run, spec)
        await self._containers.start(run.key)
        return await self._containers.inspect(run.key)

    # Starting containers

    async def pull(self, run: Run, pod: Pod) -> None:
        await self._puller.pull_for(run, pod)

    async def start(self, run: Run, pod: Pod) -> State:
        info = await self._containers.inspect(run.key)
        if not info:
            try:
                spec = await self._container_spec(run, pod)
                await self._create(run, spec)
            except EngineError as error:
                raise RetryLater(str(error), reason="CreateContainerError") from error
        if not info or is_unstarted(info):
            try:
                async with self._sub_paths.starting(run, pod):
                    await self._containers.start(run.key)
            except RetryLater:
                await self.remove(run)  # or it would be started later with paths that are stale
                raise
            except EngineError as error:
                return await self._failed_start(run, error)
        info = await self._containers.inspect(run.key)
        return await self._report(info)

    async def _container_spec(self, run: Run, pod: Pod) -> dict[str, Any]:
        """Return all that the engine must be told in order to create a container."""
        container = pod.container(run.container)
        podman = self._facts.is_podman
        security = security_context(pod.manifest, container.manifest)
        image = await self._engine.call("GET", images.image_path(container.image))
        user = await self._users.resolve(security, image)

        host_config: dict[str, Any] = {}
        host_config |= specs.namespaces(pod, container, run.pod_key, podman=podman)
        host_config |= specs.resources(pod, container, self._facts.memory)
        host_config |= await run_sync(partial(confinement, security, self._config, podman=podman))
        host_config |= log_config(self._config, podman=podman)
        host_config["Mounts"] = await run_sync(bind_mounts, container)
        host_config["GroupAdd"] = user.groups

        hostname = pod.hostname or self._facts.hostname
        process = specs.process_spec(container, hostname, image)
        labels = await self._sub_paths.labels_for(run, pod)
        return process | {"User": user.user, "HostConfig": host_config, "Labels": labels}

    async def _create(self, run: Run, spec: dict[str, Any]) -> None:
        """Create a container or a sandbox, and pass on the engine's warnings as Events."""
        warnings = await self._containers.create(run, spec)
        has_memory_limit = spec["HostConfig"].get("Memory")
        if has_memory_limit and not self._facts.limits_memory and not warnings:
            warnings = ["The host has no memory cgroup, so the memory limit is not enforced"]
        for warning in warnings:
            if run.container and _ABOUT_THE_NETWORK in warning:
                continue
            about = f"container {run.container}" if run.container else "the pod's sandbox"
            message = f"The engine warns about {about}: {warning}"
            self.context.event(run.key, "EngineWarning", message, warning=True)

    async def _failed_start(self, run: Run, error: EngineError) -> State:
        """Return the state of a container that the engine has created but could not start."""
        state = Ended(exit_code=_COULD_NOT_START, reason="StartError", message=str(error))
        info = await self._containers.inspect(run.key)
        if not info:
            return state
        return await self._with_ids(state, info)

    async def resize(self, run: Run, pod: Pod) -> None:
        container = pod.container(run.container)
        wanted = specs.resources(pod, container, self._facts.memory)
        del wanted["OomScoreAdj"]  # which cannot be changed
        used = await usage.usage_of(self._engine, run.key)
        check_memory_is_above_usage(wanted["Memory"], used.memory_bytes if used else 0)
        await self._engine.call("POST", f"/containers/{run.key}/update", wanted)

    # Observing containers

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        listed = await self._containers.by_name()
        alive = {name: entry for name, entry in listed.items() if entry["State"] in ALIVE}
        states: dict[str, State] = {}
        for run in runs:
            entry = alive.get(run.key)
            try:
                states[run.key] = await self._observe_one(run, entry)
                if entry and entry["State"] == "paused":
                    await self._sub_paths.resume_if_forgotten(run)
                if entry and run.pod_key not in alive:
                    await self._stop_stranded(run)
            except (EngineError, LookupError, TypeError, ValueError) as error:
                message = f"Cannot observe container {run.container}: {error}"
                self.context.event(run.key, "ProviderError", message, warning=True)
        await self._enforce_pod_limits([run for run in runs if run.key in alive])
        return states

    async def discover(self) -> Iterable[Run]:
        listed = await self._containers.by_name()
        return [Run(key=name, handle=entry["Id"]) for name, entry in listed.items()]

    async def _observe_one(self, run: Run, alive: Mapping[str, Any] | None) -> State:
        """Return a run's state. `alive` is its entry in the engine's list, if it is alive."""
        if alive and alive["Id"] in self._image_ids:
            # One that has been reported before needs no inspection. Its start time is kept.
            return Running(handle=alive["Id"], image_id=self._image_ids[alive["Id"]])
        info = await self._containers.inspect(run.key)
        return await self._report(info)

    async def _report(self, info: Any) -> State:
        """Return the state of an inspected container, with what only this provider knows of it."""
        state = state_of(info)
        if isinstance(state, Gone):
            return state
        if isinstance(state, Ended) and state.exit_code and info["Id"] in self._killed_for_memory:
            state = replace(state, reason="OOMKilled")
        return await self._with_ids(state, info)

    async def _with_ids(self, state: Present, info: Any) -> State:
        """Add the ids of the container and of its image to a state."""
        handle = info["Id"]
        if handle not in self._image_ids:
            image = await self._engine.find(f"/images/{info['Image']}/json")
            if not image:  # it has been removed since the container was created
                image = {"Id": info["Image"]}
            self._image_ids[handle] = images.image_id(info["Config"]["Image"], image)
        return replace(state, handle=handle, image_id=self._image_ids[handle])

    # Stopping containers

    async def stop(self, run: Run, grace: float) -> State:
        info = await self._containers.inspect(run.key)
        if is_running(info):
            stop_signal = info["Config"].get("StopSignal") or "TERM"
            signal = str(stop_signal) if grace else "KILL"
            async with self._sub_paths.lock(run):
                await self._containers.signal(run.key, signal)
            info = await self._containers.inspect(run.key)
        return await self._report(info)

    async def remove(self, run: Run) -> None:
        info = await self._containers.inspect(run.key)
        if info:
            if self._facts.is_podman:  # it removes no container before those that have joined it
                for name in await self._containers.debuggers_of(run.pod_key, info["Id"]):
                    await self.remove(replace(run, key=name))
            await self._containers.delete(run.key)
            self._image_ids.pop(info["Id"], None)
            self._killed_for_memory.discard(info["Id"])
        self._kill_at.pop(run.key, None)

    async def _stop_stranded(self, run: Run) -> None:
        """Stop a container whose network has gone with its sandbox, in the pod's grace period."""
        if run.key not in self._kill_at:
            grace = _grace_period_of(run)
            self._kill_at[run.key] = anyio.current_time() + grace
            message = f"Stopping container {run.container}: the pod's sandbox has died"
            self.context.event(run.key, "Killing", message)
            await self.stop(run, grace)
        elif anyio.current_time() >= self._kill_at[run.key]:
            await self.stop(run, 0)

    async def _enforce_pod_limits(self, running: Iterable[Run]) -> None:
        """Kill the largest container of each pod that is over its own memory limit."""
        async for run in usage.greediest_of_full_pods(self._engine, running):
            with suppress(EngineError):  # the next observation tries again
                info = await self._engine.call("GET", f"/containers/{run.key}/json")
                self._killed_for_memory.add(info["Id"])
                await self.stop(run, 0)

    # Serving users

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        log = read_log(self._engine, run.key, options, podman=self._facts.is_podman)
        return without_carriage_returns(log)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        lock = self._sub_paths.lock(run) if self._sub_paths.may_pause(run) else None
        return await sessions.execute(self._engine, run.key, command, streams, lock)

    async def attach(self, run: Run, streams: Streams) -> None:
        await sessions.attach(self._engine, run.key, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        sandbox = await self._engine.call("GET", f"/containers/{run.key}/json")
        if is_on_host_network(sandbox):
            return await anyio.connect_tcp("localhost", port)
        relay_image = partial(self._relay_image, run)
        return await forwarding.connect(self._engine, sandbox, port, relay_image)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        usages = {}
        for run in runs:
            measured = await usage.usage_of(self._engine, run.key)
            if measured:
                usages[run.key, run.container] = measured
        return Stats(containers=usages)

    # Disks and volumes

    async def disk_usage(self, run: Run) -> int:
        return await usage.container_bytes(self._engine, run.key, self.disks)

    async def _measure_locked(self, run: Run, path: Path) -> int:
        return await self._locked.measure(run, path)

    async def _empty_locked(self, run: Run, path: Path) -> None:
        await self._locked.empty(run, path)

    # The provider's own images

    async def _relay_image(self, run: Run) -> str:
        """Return the name of the relay image, once the engine has it."""
        image = self._config.relay_image
        await self._pull_own_image(run, "relayImage", image)
        return image

    async def _pull_own_image(self, run: Run, setting: str, image: str) -> None:
        """Get an image that a setting names, or raise a ValueError that names the setting."""
        try:
            await self._puller.pull_own(run, image)
        except EngineError as error:
            raise ValueError(f"cannot pull the {setting} {image}: {error}") from None


def _grace_period_of(run: Run) -> float:
    """Return the grace period of a run's pod. An orphan has none."""
    if not run.manifest:
        return 0
    grace: float = run.manifest["spec"].get("terminationGracePeriodSeconds", 0)
    return grace
