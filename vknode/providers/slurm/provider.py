"""The provider, which runs each pod as one Slurm job.

A runner inside the job does the kubelet's work there: init containers, probes, hooks and restarts.
So this side only stages the pod, submits the job, and passes on requests to update or stop it. It
learns what has become of its jobs from `queue.py`.
"""

import hashlib
import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple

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
from vknode.containers.line_ends import without_carriage_returns
from vknode.contract.state import Suspended
from vknode.providers.slurm import sessions
from vknode.providers.slurm.annotations import wishes
from vknode.providers.slurm.bundle import runner_path
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.formats.calls import CallError
from vknode.providers.slurm.formats.pod_file import StagedPod, has_own_network, stage_pod
from vknode.providers.slurm.images import SiteImages
from vknode.providers.slurm.link import LoginLink
from vknode.providers.slurm.networks import NetworkTrial, gets_own_network
from vknode.providers.slurm.options import chosen_options, runner_arguments, sbatch_arguments
from vknode.providers.slurm.queue import Queue
from vknode.providers.slurm.refusals import refusal_of_new_pod, refusal_of_spec
from vknode.providers.slurm.script import with_setup
from vknode.providers.slurm.site.failures import Closed, JobRefused, OverLimit
from vknode.providers.slurm.states import is_under_way, queued

_CONCURRENT_COMMANDS = 4
_SCANCEL_DELAY = 10
"""Slurm cancels a job whose runner is so many seconds past the end of its grace period."""
_LAST_LINES_TIMEOUT = 5
_MAX_PODS = 10_000
_WHAT_IS_PUT_OFF = ("account", "partition", "qos", "reservation", "nodelist", "licenses")
"""If Slurm puts off one job, it would put off any other with the same values of these options."""


class _PutOff(NamedTuple):
    """Slurm takes no job of some kind for now, and is not asked again before `until`."""

    until: float
    reason: str
    message: str


class SlurmProvider(Provider):
    """This makes a node of a Slurm cluster, which it reaches on this host or over ssh."""

    Config = SlurmConfig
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
    _mounts_claims = True
    _runs_as_kubelet = True
    _names_peers = True
    runs_init_containers = True
    runs_probes = True
    single_node = True
    survives_outage = True
    idempotent_start = True  # a job's directory remembers it until the pod is deleted
    max_concurrent_starts = 64  # most of them wait for an image
    call_timeout = 300
    poll_interval = 60  # every change comes with a hint

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config: SlurmConfig = context.config
        self._link = LoginLink()
        self._calls = self._link.calls
        self._queue = Queue(context, self._link, _directory_of_node(context))
        self._images = SiteImages(self._calls, context)
        self._network_trial = NetworkTrial(self._calls)
        self._service_namespaces = self._config.service_namespaces
        self._command_slots = anyio.Semaphore(_CONCURRENT_COMMANDS)
        self._put_off: dict[tuple[str | None, ...], _PutOff] = {}
        self._stop_deadlines: dict[str, float] = {}
        self._log_readers: dict[anyio.Event, str] = {}
        """Each reader of a log has an event that is set when it is done, and its run's key."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._queue.run)
            yield
            tasks.cancel_scope.cancel()

    async def ping(self) -> None:
        problem = await self._first_poll()
        if problem:
            raise ConnectionError(problem)

    async def describe_node(self, name: str) -> NodeDescription:
        if not self._queue.offer:
            await self.ping()
        offer = self._queue.offer
        assert offer
        gpus: dict[str, Any] = dict(offer.capacity)
        cpus = gpus.pop("cpus", 0)
        mebibytes = gpus.pop("mebibytes", 0)
        capacity: dict[str, Any] = {
            "cpu": cpus,
            "memory": f"{mebibytes}Mi",
            "ephemeral-storage": f"{offer.disk // 1024}Ki",
            "pods": _MAX_PODS,
        }
        return NodeDescription(capacity=capacity | gpus, architecture=offer.machine)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        return refusal_of_new_pod(self._config, manifest)

    async def start(self, run: Run, pod: Pod) -> State:
        await self._first_poll()
        state = self._queue.states.get(run.key)
        if not isinstance(state, Gone | None):
            return state
        if self._has_own_network(pod.manifest):
            await self._require_pod_network()
        staged = await self._stage(run, pod, starting=True)
        job_id = await self._submit(run, pod, staged)
        self._announce_submission(run, pod, job_id)
        if self._config.runtime == "apptainer":
            self._warn_of_lost_variables(run, pod)
        return self._queue.submitted(run.key, queued(job_id))

    async def update(self, run: Run, pod: Pod) -> None:
        # An edit may name another image, and a new agent may have stricter guards.
        refusal = self._config.refusal(pod.manifest) or refusal_of_spec(self._config, pod.manifest)
        if refusal:
            raise RetryLater(refusal, reason="Refused")
        await self._first_poll()
        staged = await self._stage(run, pod, starting=False)
        await self._calls.update(run.key, staged)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        problem = await self._first_poll()
        if problem:
            return {}
        states = {}
        for run in runs:
            state = self._queue.states.get(run.key, Gone())
            if state:
                states[run.key] = state
        return states

    async def stop(self, run: Run, grace: float) -> State | None:
        """Ask the runner to stop the pod. scancel would signal its hooks too, so it comes last."""
        await self._first_poll()
        state = self._queue.states.get(run.key)
        if isinstance(state, Ended):
            await self._calls.release(run.key)
            return state
        now = anyio.current_time()
        deadline = self._stop_deadlines.get(run.key, math.inf)
        # A later request may bring the deadline forward, but never moves it back.
        new_grace = grace if now + grace < deadline else None
        is_overdue = now > deadline + _SCANCEL_DELAY
        is_listed = not isinstance(state, Gone | None)
        async with self._command_slots:
            await self._calls.stop(run.key, grace=new_grace, overdue=is_overdue, listed=is_listed)
        self._stop_deadlines[run.key] = min(deadline, now + grace)
        states = await self.observe([run])
        return states.get(run.key)

    async def remove(self, run: Run) -> None:
        await self._let_log_readers_finish(run)
        await self._first_poll()
        async with self._command_slots:
            await self._calls.remove(run.key)
        self._images.forget(run.key)
        self._queue.removed(run.key)
        self._stop_deadlines.pop(run.key, None)

    async def discover(self) -> Iterable[Run]:
        await self.ping()
        states = self._queue.states.items()
        return [Run(key=key, handle=getattr(state, "handle", "")) for key, state in states]

    async def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        def has_ended() -> bool:
            return isinstance(self._queue.states.get(run.key, Gone()), Ended | Gone)

        await self._first_poll()
        done = anyio.Event()
        self._log_readers[done] = run.key
        try:
            log = sessions.read_log(self._calls, run, options, has_ended)
            async with aclosing(without_carriage_returns(log)) as chunks:
                async for chunk in chunks:
                    yield chunk
        finally:
            del self._log_readers[done]
            done.set()

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        self._check_not_suspended(run)
        return await sessions.run_command(self._link, run, command, streams)

    async def attach(self, run: Run, streams: Streams) -> None:
        self._check_not_suspended(run)
        await sessions.run_command(self._link, run, None, streams)

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        self._check_not_suspended(run)
        return await sessions.forward(self._link, run, port)

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        usages = {}
        for run in runs:
            of_the_pod = self._queue.usage.get(run.key, {})
            if run.container in of_the_pod:
                cpu_seconds, memory_bytes = of_the_pod[run.container]
                usage = Usage(cpu_seconds=cpu_seconds, memory_bytes=memory_bytes)
                usages[run.key, run.container] = usage
        return Stats(containers=usages)

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return gets_own_network(self._config, manifest)

    async def _why_no_pod_network(self) -> str | None:
        return await self._network_trial.lack()

    async def _open_gateway(self, run: Run) -> ByteStream:
        if not is_under_way(self._queue.states.get(run.key)):
            raise ConnectionRefusedError("the pod's job is not running")
        return await self._link.open_stream(run.key, "gateway")

    async def _require_pod_network(self) -> None:
        lack = await self._why_no_pod_network()
        if lack:
            message = f"the pod cannot have a network of its own: {lack}"
            raise RetryLater(message, reason="NoPodNetwork")

    async def _first_poll(self) -> str | None:
        """Wait until the login node has been tried once, so that a new agent reports no outage.

        Return why the latest poll has failed, if it has.
        """
        return await self._queue.problem.wait(0)

    async def _stage(self, run: Run, pod: Pod, *, starting: bool) -> StagedPod:
        """Return the content of the job's `pod.json`, once the images that it names are there."""
        images = None
        if self._config.runtime == "apptainer":
            images = await self._images.prepare(run, pod, starting=starting)
        return stage_pod(
            pod,
            images=images,
            domain=self.context.cluster_domain,
            scratch_dir=self._config.scratch_dir,
            host_roots=self._config._host_roots(),
            own_network=self._has_own_network(pod.manifest),
        )

    async def _submit(self, run: Run, pod: Pod, staged: StagedPod) -> str:
        """Return the job's id. Once Slurm puts a pod off, those like it wait without asking."""
        chosen = chosen_options(self._config, pod.manifest)
        kind_of_job = tuple(chosen.get(name) for name in _WHAT_IS_PUT_OFF)
        runner = await runner_path(self._config.work_dir)
        own_network = has_own_network(staged)
        options = sbatch_arguments(self._config, pod, self._queue.rules, own_network=own_network)
        arguments = runner_arguments(self._config, pod.manifest)
        script = "#!/bin/bash\n" + with_setup(self._config, runner, *arguments)
        async with self._command_slots:
            put_off = self._put_off.get(kind_of_job)
            if not put_off or anyio.current_time() >= put_off.until:
                try:
                    return await self._calls.submit(run.key, staged, options, script)
                except CallError as error:
                    if error.was(JobRefused):
                        raise PermanentError(error) from None
                    reason = _reason_to_wait(error)
                    if not reason:
                        raise
                    until = anyio.current_time() + self._config.poll_interval
                    put_off = _PutOff(until, reason, str(error))
                    self._put_off[kind_of_job] = put_off
        raise RetryLater(put_off.message, reason=put_off.reason)

    def _announce_submission(self, run: Run, pod: Pod, job_id: str) -> None:
        message = f"Submitted Slurm job {job_id}"
        annotations = pod.manifest["metadata"].get("annotations", {})
        if "job-name" in wishes(annotations):
            message += ", under a name of vknode's in place of --job-name"
        self.context.event(run.key, "Submitted", message)

    def _warn_of_lost_variables(self, run: Run, pod: Pod) -> None:
        for container in (*pod.init_containers, *pod.containers):
            lost = [name for name in container.env if not name.isidentifier()]
            if lost:
                message = f"Apptainer cannot set the variables {', '.join(lost)}"
                self.context.event(run.key, "FieldsIgnored", message, warning=True)

    async def _let_log_readers_finish(self, run: Run) -> None:
        """Give whoever follows one of the pod's logs a moment to get its end."""
        readers = [done for done, key in self._log_readers.items() if key == run.key]
        with anyio.move_on_after(_LAST_LINES_TIMEOUT):
            for done in readers:
                await done.wait()

    def _check_not_suspended(self, run: Run) -> None:
        """Fail a session at once if the job is frozen, since it would only time out."""
        state = self._queue.states.get(run.key)
        if isinstance(state, Suspended):
            raise ConnectionError(state.message)


def _directory_of_node(context: Context) -> str:
    """Return the directory of the node's jobs. Its hash tells apart nodes of different clusters."""
    config: SlurmConfig = context.config
    node = context.node_names[0]
    digest = hashlib.sha256(f"{context.owner}/{node}".encode()).hexdigest()
    # A node's whole name may be too long for a file's.
    return f"{config.work_dir}/nodes/{node[:100]}-{digest[:10]}"


def _reason_to_wait(error: CallError) -> str | None:
    """Return the reason that a pod shows if sbatch has put its job off, and otherwise None."""
    if error.was(OverLimit):
        return "SubmissionLimit"
    if error.was(Closed):
        return "SubmissionClosed"
    return None
