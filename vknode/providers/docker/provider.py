"""Containers on a Docker engine. Each is named by its run's key. A sandbox holds the network."""

import json
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from datetime import datetime
from typing import Any

import anyio
from anyio.abc import ByteStream
from pydantic import Field, field_validator

from vknode.contract.access import LogChunk, LogOptions, Stats, Streams, Usage
from vknode.contract.context import Context
from vknode.contract.guards import Guards
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, PermanentError, RetryLater, Running, State
from vknode.providers.docker import images, sessions, specs
from vknode.providers.docker.admission import unsupported_features
from vknode.providers.docker.engine import Engine, EngineError
from vknode.runtime.base import ContainerRuntime

_UNSTARTED = ("created", "configured", "initialized")
_ALIVE = ("running", "paused", "stopping")


class DockerConfig(Guards):
    host: str = Field(
        default_factory=lambda: os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock",
        validate_default=True,
    )
    pause_image: str = "registry.k8s.io/pause:3.10"
    network: str = "bridge"

    @field_validator("host")
    @classmethod
    def _can_be_dialled(cls, host: str) -> str:
        if not host.startswith(("unix://", "tcp://")):
            raise ValueError("it, or DOCKER_HOST, must be unix:///PATH or tcp://HOST:PORT")
        return host


class DockerProvider(ContainerRuntime):
    Config = DockerConfig
    volume_kinds = ("configMap", "downwardAPI", "emptyDir", "hostPath", "projected", "secret")
    local_volumes = True
    single_node = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: DockerConfig = context.config
        self._labels = {"vknode/cluster": context.owner, "vknode/node": context.node_names[0]}
        self._filters = {"label": [f"{key}={value}" for key, value in self._labels.items()]}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._engine = Engine(self._config.host)
        async with aclosing(self._engine), anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_exits)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        async with self._engine.stream("GET", "/_ping"):
            pass

    async def describe_node(self, name: str) -> NodeDescription:
        host = await self._engine.call("GET", "/info")
        return NodeDescription(
            capacity={"cpu": str(host["NCPU"]), "memory": f"{host['MemTotal'] // 1024}Ki"},
            architecture=host["Architecture"],
        )

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return self._config.refusal(manifest) or "; ".join(unsupported_features(manifest)) or None

    async def open_sandbox(self, run: Run) -> Sequence[str]:
        assert run.manifest
        info, image = await self._inspect(run.key), self._config.pause_image
        if not info:
            if not await self._engine.find(images.image_path(image)):
                try:
                    await images.pull(self._engine, image, ())
                except EngineError as error:
                    raise RuntimeError(f"cannot pull the pauseImage {image}: {error}") from error
            await self._create(run, specs.sandbox_spec(run.manifest, image, self._config.network))
        if not (info and info["State"]["Running"]):
            for name in await self._list() if info else ():
                if name.startswith(f"{run.key}-"):  # it would stay behind in the old network
                    await self._signal(name, "KILL")
            await self._engine.call("POST", f"/containers/{run.key}/start")
            info = await self._inspect(run.key)
        return self.context.node_addresses if _on_host(info) else _addresses(info)

    async def close_sandbox(self, run: Run) -> None:
        await self.stop(run, 0)

    async def remove_sandbox(self, run: Run) -> None:
        await self.remove(run)

    async def pull(self, run: Run, pod: Pod) -> None:
        container = pod.container(run.container)
        image, policy = container.image, container.manifest["imagePullPolicy"]
        if await self._engine.find(images.image_path(image)) and policy != "Always":
            return
        if policy == "Never":
            message = f"the image {image} is not present, and imagePullPolicy is Never"
            raise RetryLater(message, reason="ErrImageNeverPull")
        self.context.event(run.key, "Pulling", f"Pulling image {image}")
        await images.pull(self._engine, image, pod.pull_credentials)
        self.context.event(run.key, "Pulled", f"Pulled image {image}")

    async def start(self, run: Run, pod: Pod) -> State:
        if not (info := await self._inspect(run.key)):
            container = pod.container(run.container)
            image = await self._engine.call("GET", images.image_path(container.image))
            user = image["Config"].get("User") or ""
            await self._create(run, specs.container_spec(pod, container, run.pod_key, user))
        if not info or info["State"]["Status"] in _UNSTARTED:
            try:
                await self._engine.call("POST", f"/containers/{run.key}/start")
            except EngineError as error:
                raise PermanentError(str(error)) from error
        return _state(await self._inspect(run.key))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        listed = await self._list()
        alive = {
            name: container["Id"]
            for name, container in listed.items()
            if container["State"] in _ALIVE
        }
        states: dict[str, State] = {}
        for run in runs:
            if run.key not in alive:
                states[run.key] = _state(await self._inspect(run.key))
                continue
            states[run.key] = Running(handle=alive[run.key])
            if run.pod_key not in alive:  # its network went with the sandbox
                await self._signal(run.key, "KILL")
        return states

    async def stop(self, run: Run, grace: float) -> State:
        if isinstance(_state(info := await self._inspect(run.key)), Running):
            stop_signal = info["Config"].get("StopSignal") or "TERM"
            await self._signal(run.key, str(stop_signal) if grace else "KILL")
            info = await self._inspect(run.key)
        return _state(info)

    async def remove(self, run: Run) -> None:
        if await self._inspect(run.key):
            await self._engine.call("DELETE", f"/containers/{run.key}", force="1", v="1")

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
            with suppress(EngineError, OSError, ValueError):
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
