"""The calls of a runtime, each together with its share of the work on local volumes.

They go through `backend/client.py`, and change no state of a worker. All pod workers of an agent
share one `RuntimeClient`. A parameter named `whole` is the run that stands for the whole pod.
"""

from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial

import anyio

from vknode.backend.answers import checked_sandbox
from vknode.backend.client import ProviderClient
from vknode.concurrency.slots import Slots
from vknode.containers.checks import why_no_start
from vknode.containers.volumes.local import LocalVolumes
from vknode.contract.access import LogOptions
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import FAILED_MOUNT, Ended, PermanentError, RetryLater, Sandbox, State
from vknode.errors import explain
from vknode.podspec.containers import containers_of

_PULL_DEADLINE = 3600
# A kubelet takes a termination message from so much of the end of the log.
_LAST_LINES = 80
_LAST_BYTES = 2048
_LAST_LINES_DEADLINE = 2


class RuntimeClient:
    """Calls a runtime. Each method raises whatever the runtime raises, or TimeoutError."""

    def __init__(self, runtime: ContainerRuntime, client: ProviderClient) -> None:
        self.runtime = runtime
        self.client = client
        self.capabilities = client.capabilities
        self.volumes: LocalVolumes | None = None
        if self.capabilities.local_volumes:
            self.volumes = LocalVolumes(runtime, self.capabilities.call_timeout)
        self.start_slots = Slots(self.capabilities.max_concurrent_starts)

    def volumes_of(self, run: Run) -> LocalVolumes | None:
        """Return what keeps the volumes of a run's pod, if that has any on this host."""
        if self.volumes and self.client.capabilities_for(run.manifest).local_volumes:
            return self.volumes
        return None

    async def make_directory(self, whole: Run) -> None:
        """Make the pod's directory, if it is to have one."""
        volumes = self.volumes_of(whole)
        if volumes:
            await self.client.call_about(volumes.create, whole)

    async def remove_directory(self, whole: Run) -> None:
        if self.volumes:
            await self.client.call_about(self.volumes.remove, whole)

    async def write_volumes(self, whole: Run, pod: Pod) -> None:
        volumes = self.volumes_of(whole)
        if not volumes:
            return
        try:
            await self.client.call_about(volumes.update, whole, pod)
        except (OSError, ValueError) as error:
            raise RetryLater(explain(error), reason=FAILED_MOUNT) from error

    async def open_sandbox(self, whole: Run) -> Sandbox:
        answer = await self.client.call_about(self.runtime.open_sandbox, whole)
        return checked_sandbox(answer, self.client.warner(whole.key))

    async def close_sandbox(self, whole: Run) -> None:
        """Free what a pod that has ended no longer needs: its sandbox, and its volumes' files."""
        await self.client.call_about(self.runtime.close_sandbox, whole)
        volumes = self.volumes_of(whole)
        if volumes:
            await self.client.call_about(volumes.end, whole)

    async def remove_sandbox(self, whole: Run) -> None:
        await self.client.call_about(self.runtime.remove_sandbox, whole)
        await self.remove_directory(whole)

    async def pull(self, run: Run, pod: Pod) -> None:
        await self.client.call_about(self.runtime.pull, run, pod, timeout=_PULL_DEADLINE)

    async def mount(self, whole: Run, run: Run, pod: Pod) -> Pod:
        """Return the pod with a local path for each mount of `run`, if its volumes are local."""
        volumes = self.volumes_of(whole)
        if not volumes:
            return pod
        return await self.client.call_about(volumes.mount, whole, pod, run)

    async def start(self, run: Run, pod: Pod) -> State:
        obstacle = why_no_start(pod, run.container)
        if obstacle:
            raise PermanentError(obstacle)
        return await self.client.start(run, pod)

    async def remove(self, run: Run) -> None:
        await self.client.remove(run)
        volumes = self.volumes_of(run)
        if volumes:
            await self.client.call_about(volumes.drop_message, run)

    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State | None]:
        """Observe containers, and give each end its termination message."""
        if not runs:
            return {}
        states = await self.client.observe(runs)
        for run in runs:
            state = states.get(run.key)
            if state:
                states[run.key] = await self.with_message(run, state)
        return states

    async def with_message(self, run: Run, state: State) -> State:
        """Return the state with the container's termination message, if it is an end with none."""
        if not isinstance(state, Ended) or state.message:
            return state
        message = b""
        volumes = self.volumes_of(run)
        if volumes:
            read = partial(volumes.message, run)
            message = await self.client.call((run.key, "message"), read)
        if not message and state.exit_code and self._falls_back_to_log(run):
            message = await self._last_lines(run)
        return replace(state, message=message.decode(errors="replace"))

    def _falls_back_to_log(self, run: Run) -> bool:
        for spec in containers_of(run.manifest):
            if spec["name"] == run.container and self.capabilities.has_logs:
                return spec.get("terminationMessagePolicy") == "FallbackToLogsOnError"
        return False

    async def _last_lines(self, run: Run) -> bytes:
        """Return the end of a container's log, or nothing if that cannot be read soon."""
        text = b""
        with suppress(Exception), anyio.move_on_after(_LAST_LINES_DEADLINE):
            async with aclosing(self.client.logs(run, LogOptions(tail=_LAST_LINES))) as chunks:
                async for chunk in chunks:
                    text = (text + chunk.data)[-_LAST_BYTES:]
            return b"".join(text.splitlines(keepends=True)[-_LAST_LINES:])
        return b""
