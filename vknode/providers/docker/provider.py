"""Containers on a Docker engine. Each is named by its run's key. A sandbox holds the network."""

import hashlib
import json
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import anyio
import psutil
from anyio.abc import ByteStream
from anyio.to_thread import run_sync

from vknode.contract.access import LogChunk, LogOptions, Stats, Streams, Usage
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, RetryLater, Running, Sandbox, State, Waiting
from vknode.providers.docker import images, sessions, specs
from vknode.providers.docker.accounts import Identities
from vknode.providers.docker.admission import unsupported_features
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.engine import Engine, EngineError, Host
from vknode.providers.docker.mounts import bind_mounts
from vknode.providers.docker.resources import resources
from vknode.providers.docker.security import confinement, security_context
from vknode.runtime.base import ContainerRuntime

_UNSTARTED = ("created", "configured", "initialized")
_ALIVE = ("running", "paused", "stopping")


class DockerProvider(ContainerRuntime):
    Config = DockerConfig
    volume_kinds = (
        *("configMap", "downwardAPI", "emptyDir", "ephemeral", "hostPath"),
        *("persistentVolumeClaim", "projected", "secret"),
    )
    enforces_capacity = True
    local_volumes = True
    single_node = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: DockerConfig = context.config
        self._labels = {"vknode/cluster": context.owner, "vknode/node": context.node_names[0]}
        self._filters = {"label": [f"{key}={value}" for key, value in self._labels.items()]}
        self._host = Host()
        self._image_ids: dict[str, str] = {}
        self._kill_at: dict[str, float] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._engine = Engine(self._config.host)
        ours = hashlib.sha256(json.dumps(self._labels).encode()).hexdigest()[:10]
        self._identities = Identities(self._engine, f"vknode-accounts-{ours}")
        async with aclosing(self._engine), anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_exits)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        async with self._engine.stream("GET", "/_ping"):
            pass
        pid = await self._engine.pid()
        if pid != self._host.pid:  # this is the first ping, or the engine has restarted
            self._host = await self._engine.describe(pid)
            self.mounter_pid = pid

    async def describe_node(self, name: str) -> NodeDescription:
        host = await self._engine.call("GET", "/info")
        disk = await run_sync(psutil.disk_usage, str(self.context.state_dir))
        capacity = {
            "cpu": str(host["NCPU"]),
            "memory": f"{host['MemTotal'] // 1024}Ki",
            "ephemeral-storage": f"{disk.total // 1024}Ki",
        }
        return NodeDescription(capacity=capacity, architecture=host["Architecture"])

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        config, has_apparmor = self._config, self._host.has_apparmor
        unsupported = unsupported_features(manifest, config, has_apparmor=has_apparmor)
        return config.refusal(manifest) or "; ".join(dict.fromkeys(unsupported)) or None

    async def open_sandbox(self, run: Run) -> Sandbox:
        if not ((info := await self._inspect(run.key)) and info["State"]["Running"]):
            try:
                info = await self._start_sandbox(run, exists=bool(info))
            except (EngineError, ValueError) as error:
                raise RetryLater(str(error), reason="FailedCreatePodSandBox") from error
        return Sandbox(
            addresses=self.context.node_addresses if _on_host(info) else _addresses(info),
            started_at=datetime.fromisoformat(info["State"]["StartedAt"]),
        )

    async def close_sandbox(self, run: Run) -> None:
        await self.stop(run, 0)

    async def remove_sandbox(self, run: Run) -> None:
        await self.remove(run)

    async def pull(self, run: Run, pod: Pod) -> None:
        container = pod.container(run.container)
        image, policy = container.image, container.manifest["imagePullPolicy"]
        try:
            path = images.image_path(image)
        except ValueError as error:
            raise RetryLater(str(error), reason="InvalidImageName") from error
        named = {secret.get("name") for secret in pod.manifest["spec"].get("imagePullSecrets", ())}
        if missing := ", ".join(sorted(filter(None, named - pod.secrets.keys()))):
            message = f"The image pull secrets {missing} were not found, so a pull may fail"
            self.context.event(run.key, "FailedToRetrieveImagePullSecret", message, warning=True)
        if policy != "Always" and await self._engine.find(path):
            return self.context.event(run.key, "Pulled", f"Image {image} is already present")
        if policy == "Never":
            message = f"the image {image} is not present, and imagePullPolicy is Never"
            raise RetryLater(message, reason="ErrImageNeverPull")
        self.context.event(run.key, "Pulling", f"Pulling image {image}")
        began = anyio.current_time()
        await images.pull(self._engine, image, pod.credentials_for(image))
        seconds = anyio.current_time() - began
        self.context.event(run.key, "Pulled", f"Pulled image {image} in {seconds:.1f}s")

    async def start(self, run: Run, pod: Pod) -> State:
        if not (info := await self._inspect(run.key)):
            try:
                await self._create(run, await self._container_spec(run, pod))
            except EngineError as error:
                raise RetryLater(str(error), reason="CreateContainerError") from error
        if not info or info["State"]["Status"] in _UNSTARTED:
            try:
                await self._engine.call("POST", f"/containers/{run.key}/start")
            except EngineError as error:
                refused = Ended(exit_code=128, reason="StartError", message=str(error))
                info = await self._inspect(run.key)
                return await self._identified(refused, info) if info else refused
        return await self._report(await self._inspect(run.key))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        listed = await self._list()
        alive = {
            name: container["Id"]
            for name, container in listed.items()
            if container["State"] in _ALIVE
        }
        states: dict[str, State] = {}
        for run in runs:
            try:
                # One that has been reported before needs no inspection. Its start time is kept.
                if (handle := alive.get(run.key)) in self._image_ids:
                    states[run.key] = Running(handle=handle, image_id=self._image_ids[handle])
                else:
                    states[run.key] = await self._report(await self._inspect(run.key))
                if handle and run.pod_key not in alive:
                    await self._stop_stranded(run)
            except (EngineError, LookupError, TypeError, ValueError) as error:
                message = f"Cannot observe container {run.container}: {error}"
                self.context.event(run.key, "ProviderError", message, warning=True)
        return states

    async def stop(self, run: Run, grace: float) -> State:
        if isinstance(_state(info := await self._inspect(run.key)), Running):
            stop_signal = info["Config"].get("StopSignal") or "TERM"
            await self._signal(run.key, str(stop_signal) if grace else "KILL")
            info = await self._inspect(run.key)
        return await self._report(info)

    async def remove(self, run: Run) -> None:
        if info := await self._inspect(run.key):
            for name in await self._debuggers_of(run, info["Id"]) if self._host.is_podman else ():
                await self.remove(replace(run, key=name))
            await self._engine.call("DELETE", f"/containers/{run.key}", force="1", v="1")
            self._image_ids.pop(info["Id"], None)
        self._kill_at.pop(run.key, None)

    async def discover(self) -> Iterable[Run]:
        return [
            Run(key=name, handle=container["Id"])
            for name, container in (await self._list()).items()
        ]

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        return sessions.logs(self._engine, run.key, options)

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await sessions.execute(self._engine, run.key, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await sessions.attach(self._engine, run.key, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        info = await self._engine.call("GET", f"/containers/{run.key}/json")
        if not (hosts := ["localhost"] if _on_host(info) else _addresses(info)):
            raise ConnectionError("the pod has no address")
        return await anyio.connect_tcp(hosts[0], port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        usages, once = {}, {"stream": "0", "one-shot": "1"}
        for run in runs:
            with suppress(EngineError, KeyError):  # it has just ended
                info = await self._engine.call("GET", f"/containers/{run.key}/stats", None, **once)
                memory = info["memory_stats"]
                details = memory.get("stats") or {}
                idle = details.get("total_inactive_file", details.get("inactive_file", 0))
                usages[run.key, run.container] = Usage(
                    cpu_seconds=info["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9,
                    memory_bytes=max(0, memory["usage"] - idle),
                )
        return Stats(containers=usages)

    async def _start_sandbox(self, run: Run, *, exists: bool) -> Any:
        assert run.manifest
        config, image = self._config, self._config.pause_image
        if not exists:
            domain = self.context.cluster_domain
            spec = specs.sandbox_spec(run.manifest, image, config.network, domain)
            if not await self._engine.find(images.image_path(image)):
                try:
                    await images.pull(self._engine, image, ())
                except EngineError as error:
                    raise ValueError(f"cannot pull the pauseImage {image}: {error}") from error
            await self._create(run, spec)
        for name in await self._list() if exists else ():
            if name.startswith(f"{run.key}-"):  # it would stay behind in the old network
                await self._signal(name, "KILL")
        await self._engine.call("POST", f"/containers/{run.key}/start")
        return await self._inspect(run.key)

    async def _container_spec(self, run: Run, pod: Pod) -> dict[str, Any]:
        container, podman = pod.container(run.container), self._host.is_podman
        security = security_context(pod.manifest, container.manifest)
        image = await self._engine.call("GET", images.image_path(container.image))
        identity = await self._identities.of(security, image)
        host_config = {
            **specs.namespaces(pod, container, run.pod_key, podman=podman),
            **resources(pod, container, self._host.memory),
            **await run_sync(partial(confinement, security, self._config, podman=podman)),
            "Mounts": await run_sync(bind_mounts, container),
            "GroupAdd": identity.groups,
        }
        process = specs.process_spec(container, pod.hostname or self._host.name)
        return process | {"User": identity.user, "HostConfig": host_config}

    async def _stop_stranded(self, run: Run) -> None:
        """Its network went with the sandbox. It gets the pod's grace period."""
        if run.key not in self._kill_at:
            grace = (run.manifest or {}).get("spec", {}).get("terminationGracePeriodSeconds", 0)
            self._kill_at[run.key] = anyio.current_time() + grace
            message = f"Stopping container {run.container}: the pod's sandbox has died"
            self.context.event(run.key, "Killing", message)
            await self.stop(run, grace)
        elif anyio.current_time() >= self._kill_at[run.key]:
            await self.stop(run, 0)

    async def _report(self, info: Any) -> State:
        state = _state(info)
        return state if isinstance(state, Gone) else await self._identified(state, info)

    async def _identified(self, state: Waiting | Running | Ended, info: Any) -> State:
        """The state with the ids of the container and its image."""
        if (handle := info["Id"]) not in self._image_ids:
            image = await self._engine.find(f"/images/{info['Image']}/json")
            name = info["Config"]["Image"]
            self._image_ids[handle] = images.image_id(name, image or {"Id": info["Image"]})
        return replace(state, handle=handle, image_id=self._image_ids[handle])

    async def _debuggers_of(self, run: Run, container_id: str) -> list[str]:
        """Those that joined its PID namespace. podman removes no container before them."""
        names = [name for name in await self._list() if name.startswith(f"{run.pod_key}-")]
        found = {name: await self._inspect(name) for name in names}
        joined = f"container:{container_id}"
        return [name for name, it in found.items() if it and it["HostConfig"]["PidMode"] == joined]

    async def _create(self, run: Run, spec: dict[str, Any]) -> None:
        assert run.manifest
        metadata = run.manifest["metadata"]
        labels = self._labels | {"vknode/pod": f"{metadata['namespace']}/{metadata['name']}"}
        await self._engine.call(
            "POST", "/containers/create", spec | {"Labels": labels}, name=run.key
        )

    async def _inspect(self, name: str) -> Any:
        return await self._engine.find(f"/containers/{name}/json")

    async def _list(self) -> dict[str, Any]:
        filters = json.dumps(self._filters)
        found = await self._engine.call("GET", "/containers/json", all="1", filters=filters)
        return {container["Names"][0].lstrip("/"): container for container in found}

    async def _signal(self, name: str, signal: str) -> None:
        try:
            await self._engine.call("POST", f"/containers/{name}/kill", signal=signal)
        except EngineError:  # also raised for a container that has just ended
            if isinstance(_state(await self._inspect(name)), Running):
                raise

    async def _watch_exits(self) -> None:
        """Ask for a container to be observed when it exits. Polling covers missed events."""
        filters = json.dumps(self._filters | {"type": ["container"], "event": ["die"]})
        while True:
            with suppress(EngineError, LookupError, OSError, TypeError, ValueError):
                async with self._engine.stream("GET", "/events", filters=filters) as events:
                    async for line in events:
                        self.context.changed(json.loads(line)["Actor"]["Attributes"]["name"])
            await anyio.sleep(1)


def _state(info: Any) -> State:
    """A container that was created but never started is Gone. The next `start` starts it."""
    if not info or (state := info["State"])["Status"] in _UNSTARTED:
        return Gone()
    began = datetime.fromisoformat(state["StartedAt"])
    if state["Status"] in _ALIVE:
        return Running(handle=info["Id"], started_at=began)
    return Ended(
        handle=info["Id"],
        exit_code=state["ExitCode"] if state["ExitCode"] >= 0 else None,
        reason="OOMKilled" if state["OOMKilled"] and state["ExitCode"] else "",
        started_at=began,
        finished_at=max(began, datetime.fromisoformat(state["FinishedAt"])),
    )


def _on_host(sandbox: Any) -> bool:
    return bool(sandbox["HostConfig"]["NetworkMode"] == "host")


def _addresses(sandbox: Any) -> list[str]:
    networks = list((sandbox["NetworkSettings"].get("Networks") or {}).values())[:1]
    found = (network.get(key) for network in networks for key in ("IPAddress", "GlobalIPv6Address"))
    return [address for address in found if address]
