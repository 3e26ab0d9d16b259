"""Pods as Slurm jobs. A runner inside each job does the kubelet's work there."""

import hashlib
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any

import anyio
from anyio.abc import ByteStream

from vknode import (
    Context,
    Ended,
    Gone,
    LogChunk,
    LogOptions,
    NodeDescription,
    PermanentError,
    Pod,
    Provider,
    RetryLater,
    Run,
    State,
    Stats,
    Streams,
    Usage,
)
from vknode.providers.slurm import sessions
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.images import prepare_images
from vknode.providers.slurm.inbound import queued
from vknode.providers.slurm.link import CallError, Channel, Link, runner_path, with_setup
from vknode.providers.slurm.options import chosen_options, sbatch_arguments
from vknode.providers.slurm.outbound import image_source, staged
from vknode.providers.slurm.queue import Queue

_CONCURRENT_COMMANDS = 4
_SCANCEL_DELAY = 10  # seconds past the end of the grace period
_LAST_LINES_TIMEOUT = 5
_MAX_PODS = 10_000


class SlurmProvider(Provider):
    Config = SlurmConfig
    volume_kinds = ("configMap", "downwardAPI", "emptyDir", "hostPath", "projected", "secret")
    runs_init_containers = runs_probes = True
    single_node = True
    survives_outage = True
    repeats_stop = False
    idempotent_start = True  # a job's directory remembers it until the pod is deleted
    max_concurrent_starts = 64  # most of them wait for an image
    call_timeout = 300
    poll_interval = 60  # every change comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: SlurmConfig = context.config
        node = context.node_names[0]
        cluster = hashlib.sha256(f"{context.owner}/{node}".encode()).hexdigest()[:10]
        self._root = f"{self._config.work_dir}/nodes/{node[:100]}-{cluster}"
        self._link = Link()
        self._queue = Queue(context, self._link, self._root)
        self._commands = anyio.Semaphore(_CONCURRENT_COMMANDS)
        self._limits: dict[tuple[str | None, ...], tuple[float, str]] = {}
        self._deadlines: dict[str, float] = {}
        self._readers: dict[anyio.Event, str] = {}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._queue.run)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        if problem := await self._queue.problem.wait(0):
            raise ConnectionError(problem)

    async def describe_node(self, name: str) -> NodeDescription:
        if not self._queue.capacity:
            await self.ping()
        found = self._queue.capacity
        capacity = {"cpu": found["cpus"], "memory": f"{found['mebibytes']}Mi", "pods": _MAX_PODS}
        capacity["ephemeral-storage"] = f"{found['disk'] // 1024}Ki"
        gpus = {"nvidia.com/gpu": found["gpus"]} if found["gpus"] else {}
        return NodeDescription(capacity=capacity | gpus, architecture=found["machine"])

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return self._config.refusal(manifest) or "; ".join(self._problems(manifest)) or None

    async def start(self, run: Run, pod: Pod) -> State:
        if not isinstance(state := self._queue.states.get(run.key), Gone | None):
            return state
        job = await self._submit(run, pod, await self._staged(run, pod, starting=True))
        self.context.event(run.key, "Submitted", f"Submitted Slurm job {job}")
        for container in (*pod.init_containers, *pod.containers):
            lost = [name for name in container.env if not name.isidentifier()]
            if lost and self._config.runtime == "apptainer":
                message = f"Apptainer cannot set the variables {', '.join(lost)}"
                self.context.event(run.key, "FieldsIgnored", message, warning=True)
        return self._queue.submitted(run.key, queued(job))

    async def update(self, run: Run, pod: Pod) -> None:
        if why := self.refusal(pod.manifest):  # an edit may name another image
            raise RetryLater(why, reason="Refused")
        await self._link.call("update", key=run.key, pod=await self._staged(run, pod))

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        if await self._queue.problem.wait(0):
            return {}
        states = ((run.key, self._queue.states.get(run.key, Gone())) for run in runs)
        return {key: state for key, state in states if state}

    async def stop(self, run: Run, grace: float) -> State | None:
        """The runner stops the pod. scancel would also signal its hooks, so it is a last resort."""
        if isinstance(state := self._queue.states.get(run.key), Ended):
            await self._link.call("release", key=run.key)
            return state
        now, deadline = anyio.current_time(), self._deadlines.get(run.key, math.inf)
        request = {
            "grace": grace if now + grace < deadline else None,
            "overdue": now > deadline + _SCANCEL_DELAY,
            "listed": not isinstance(state, Gone | None),
        }
        async with self._commands:
            await self._link.call("stop", key=run.key, **request)
        self._deadlines[run.key] = min(deadline, now + grace)
        return (await self.observe([run])).get(run.key)

    async def remove(self, run: Run) -> None:
        with anyio.move_on_after(_LAST_LINES_TIMEOUT):  # whoever follows a log gets its end
            for done in [done for done, key in self._readers.items() if key == run.key]:
                await done.wait()
        async with self._commands:
            await self._link.call("remove", key=run.key)
        self._queue.removed(run.key)
        self._deadlines.pop(run.key, None)

    async def discover(self) -> Iterable[Run]:
        await self.ping()
        states = self._queue.states.items()
        return [Run(key=key, handle=getattr(state, "handle", "")) for key, state in states]

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        def has_ended() -> bool:
            return isinstance(self._queue.states.get(run.key, Gone()), Ended | Gone)

        self._readers[done := anyio.Event()] = run.key
        try:
            async with aclosing(sessions.read_log(self._link, run, options, has_ended)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            del self._readers[done]
            done.set()

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        return await sessions.run_command(await self._channel(), run, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        await sessions.run_command(await self._channel(), run, None, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        return await sessions.forward(await self._channel(), run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        usages = {}
        for run in runs:
            if found := self._queue.usage.get(run.key, {}).get(run.container):
                usages[run.key, run.container] = Usage(cpu_seconds=found[0], memory_bytes=found[1])
        return Stats(containers=usages)

    async def _channel(self) -> Channel:
        return await Channel.open(self._config, self._root)

    async def _staged(self, run: Run, pod: Pod, *, starting: bool = False) -> dict[str, Any]:
        images = None
        if self._config.runtime == "apptainer":
            images = await prepare_images(self._link, self.context, run, pod, starting=starting)
        return staged(pod, images, self.context.cluster_domain)

    async def _submit(self, run: Run, pod: Pod, files: dict[str, Any]) -> str:
        """Once a limit is reached, the pods that share it wait a poll interval without asking."""
        chosen = chosen_options(self._config, pod.manifest)
        limit = tuple(chosen.get(name) for name in ("account", "partition", "qos"))
        script = "#!/bin/bash\n" + with_setup(self._config, await runner_path(self._config), "job")
        job = {"pod": files, "options": sbatch_arguments(self._config, pod), "script": script}
        async with self._commands:
            until, message = self._limits.get(limit, (0, ""))
            try:
                if anyio.current_time() >= until:
                    return str(await self._link.call("submit", key=run.key, **job))
            except CallError as error:
                if error.kind != "OverLimit":
                    raise PermanentError(error) if error.kind == "Refused" else error from None
                message = str(error)
                self._limits[limit] = anyio.current_time() + self._config.poll_interval, message
        raise RetryLater(message, reason="SubmissionLimit")

    def _problems(self, manifest: Mapping[str, Any]) -> Iterator[str]:
        try:
            chosen_options(self._config, manifest)
        except ValueError as error:
            yield str(error)
        for spec in (*manifest["spec"].get("initContainers", ()), *manifest["spec"]["containers"]):
            if spec.get("volumeDevices"):
                yield "volumeDevices are not supported"
            if any(m.get("recursiveReadOnly") == "Enabled" for m in spec.get("volumeMounts", ())):
                yield "recursiveReadOnly is not supported"
            if self._config.runtime == "none":
                if not spec.get("command"):
                    yield f"container {spec['name']} has no command, and images are ignored here"
            elif not self._config.allow_host_path and _is_a_path(manifest, spec["image"]):
                yield f"the image {spec['image']} is a path, which needs `allowHostPath`"


def _is_a_path(manifest: Mapping[str, Any], image: str) -> bool:
    try:
        return image_source(manifest, image).startswith("/")
    except ValueError:
        return False  # it waits with InvalidImageName
