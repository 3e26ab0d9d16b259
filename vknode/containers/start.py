"""One try to start one container: its steps in order, and what each way of failing leads to.

    admit ► write the volumes ► open the sandbox ► pull ► mount ► take a slot ► `start`

The pod is resolved once for all of these steps, and not at all if `pods/` has only just done so.
The one exception is a sandbox or a pull that takes longer than `_FRESH_FOR`: the container must not
start with variables that were read before such a wait.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import anyio

from vknode.backend.answers import blocked_by
from vknode.backend.rules.restarts import start_error
from vknode.backend.rules.settling import lost
from vknode.backend.runner import RunnerCallbacks
from vknode.containers import transitions
from vknode.containers.checks import check_memory_of_pod
from vknode.containers.runtime_client import RuntimeClient
from vknode.containers.state import ContainerState, Creating, Idle, Suspected
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import (
    FAILED_MOUNT,
    Blocked,
    Ended,
    Gone,
    PermanentError,
    RetryLater,
    Sandbox,
    State,
    Waiting,
)
from vknode.errors import explain
from vknode.podspec.resources import ResourcesByName, without_resize
from vknode.system import clock

_FRESH_FOR = 1


class StartingPod(Protocol):
    """This is what a start needs of its pod's worker."""

    run: Run
    addresses: Sequence[str]

    @property
    def has_run(self) -> bool: ...
    @property
    def granted(self) -> ResourcesByName | None: ...
    def enter_sandbox(self, sandbox: Sandbox) -> None: ...
    def set_state(self, position: int, state: ContainerState) -> None: ...
    def run_of(self, position: int, attempt: int) -> Run: ...
    def checks(self, position: int) -> frozenset[str]: ...


class ContainerStart:
    """Starts the next attempt of the container at `position`, which is Preparing."""

    def __init__(
        self,
        worker: StartingPod,
        runtime: RuntimeClient,
        callbacks: RunnerCallbacks,
        *,
        position: int,
        idle: Idle,
        scope: anyio.CancelScope,
        resolved: Pod | None,
    ) -> None:
        """The worker cancels `scope` when it no longer wants this start.

        `resolved` is the pod as it is now, if the caller has that at hand.
        """
        self._worker = worker
        self._runtime = runtime
        self._callbacks = callbacks
        self._position = position
        self._idle = idle
        self._scope = scope
        self._resolved = resolved
        self._resolved_at = resolved._resolved_at if resolved else 0
        self._attempt = idle.attempt + 1
        run = worker.run_of(position, self._attempt)
        assert run.manifest
        self._run = replace(run, manifest=without_resize(run.manifest, worker.granted))
        self._slot = f"{run.key} {id(self)}"  # a cancelled start may have the same key
        self._is_writing_volumes = False
        self._name_server = ""
        self._image_being_pulled = ""
        self._may_have_created = False

    async def outcome(self) -> ContainerState:
        """Take the steps, and return the container's state after them."""
        try:
            report = await self._runtime.client.calls.in_series(self._take_steps)
            report = await self._runtime.with_message(self._run, report)
        except RetryLater as error:
            why, delay = blocked_by(error, self._runtime.client.warner(self._run.key))
            return transitions.start_refused(self._idle, why, delay, clock.read())
        except Exception as error:
            return self._after_error(error)
        finally:  # a call that has overrun may go on for ever
            self._runtime.start_slots.release(self._slot)
        return self._after_report(report)

    async def _take_steps(self) -> State:
        worker = self._worker
        await self._callbacks.wait_to_start(self._run)
        self._callbacks.admit(self._run)
        if self._runtime.volumes_of(worker.run) and not worker.has_run:
            await self._write_volumes()  # a kubelet makes no sandbox without them
        assert self._run.manifest
        check_memory_of_pod(self._run.manifest)
        await self._open_sandbox()
        if self._runtime.capabilities.pulls_images:
            await self._pull()
        pod = await self._pod_with_variables()
        if self._name_server:
            pod = replace(pod, _name_server=self._name_server)
        pod = await self._runtime.mount(worker.run, self._run, pod)
        if self._attempt > 1:  # the latest attempt stays, for its log
            await self._runtime.remove(worker.run_of(self._position, self._attempt - 2))

        async with self._runtime.start_slots.held(self._slot):
            await self._callbacks.wait_to_start(self._run)
            await self._stop_if_unwanted()
            worker.set_state(self._position, Creating(self._idle))
            self._may_have_created = True
            return await self._runtime.start(self._run, pod)

    async def _write_volumes(self) -> None:
        pod = await self._pod()
        self._is_writing_volumes = True
        await self._runtime.write_volumes(self._worker.run, pod)
        self._is_writing_volumes = False

    async def _open_sandbox(self) -> None:
        """Open the sandbox. In a new one, init containers may have to run before this container."""
        await self._stop_if_unwanted()
        sandbox = await self._runtime.open_sandbox(self._worker.run)
        await self._stop_if_unwanted()
        self._worker.enter_sandbox(sandbox)
        await self._stop_if_unwanted()
        self._name_server = sandbox._name_server
        if self._name_server:
            await self._runtime.runtime._wait_for_network(self._worker.run)

    async def _pull(self) -> None:
        pod = await self._pod()
        self._image_being_pulled = pod.container(self._run.container).image
        await self._runtime.pull(self._run, pod)
        self._image_being_pulled = ""

    async def _pod(self) -> Pod:
        """Return the resolved pod, even if this container's variables cannot be resolved.

        A kubelet too complains about those only once it has the image.
        """
        pod = self._fresh_pod()
        if pod:
            return pod
        try:
            return await self._resolve()
        except RetryLater:
            # This may have an old copy of the variables, so it is not kept for the start itself.
            without_variables = replace(self._run, container="")
            return await self._callbacks.resolve(without_variables, self._worker.addresses)

    async def _pod_with_variables(self) -> Pod:
        pod = self._fresh_pod()
        if pod and self._run.container not in pod._without_variables:
            return pod
        return await self._resolve()

    def _fresh_pod(self) -> Pod | None:
        """Return the pod that is resolved already, at its present addresses, unless it is old."""
        pod = self._resolved
        if not pod or clock.monotonic() > self._resolved_at + _FRESH_FOR:
            return None
        if tuple(pod._addresses) != tuple(self._worker.addresses):
            self._resolved = pod.with_addresses(self._worker.addresses)
        return self._resolved

    async def _resolve(self) -> Pod:
        self._resolved = await self._callbacks.resolve(self._run, self._worker.addresses)
        self._resolved_at = clock.monotonic()
        return self._resolved

    async def _stop_if_unwanted(self) -> None:
        """Go no further once the worker has cancelled this start.

        The steps run in a task of their own, which that cancellation reaches only a moment later.
        """
        if self._scope.cancel_called:
            await anyio.sleep_forever()

    def _after_error(self, error: Exception) -> ContainerState:
        if self._is_writing_volumes and isinstance(error, TimeoutError):
            why = Blocked(reason=FAILED_MOUNT, message=explain(error))
            return transitions.start_refused(self._idle, why, None, clock.read())
        if self._image_being_pulled:
            message = f"cannot pull {self._image_being_pulled}: {explain(error)}"
            return transitions.pull_failed(self._idle, message, clock.read())
        if isinstance(error, PermanentError):
            return self._after_report(start_error(Ended, error))
        idle = transitions.start_failed(self._idle, explain(error), clock.read())
        return Suspected(idle, self._attempt) if self._may_have_created else idle

    def _after_report(self, report: State) -> ContainerState:
        settling_time = self._runtime.capabilities.settling_time
        if isinstance(report, Gone):  # as when `start` looks the container up in a list that lags
            report = Waiting() if settling_time else lost(report)
        now = clock.read()
        checks = self._worker.checks(self._position)
        state = transitions.reported(Suspected(self._idle, self._attempt), report, checks, now)
        return transitions.doubted(state, settling_time, now)
