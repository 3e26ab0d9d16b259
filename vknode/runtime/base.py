"""The contract of a back end that runs single containers."""

from collections.abc import Mapping, Sequence
from typing import Any

from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.contract.state import Sandbox
from vknode.runtime import handlers


class ContainerRuntime(BaseProvider):
    """A back end that can start and stop one container. Implement `start`, `observe` and `stop`.

    A run is one attempt at the container `pod.container(run.container)`. Starting a key that
    exists must return its state and create nothing, and a run must exist until it is removed.
    `stop` asks and returns at once. A PermanentError counts as an exit with 128. vknode adds init
    containers, sidecars, restarts with back-off, probes, hooks and the order of stopping.
    Containers are observed soon after an edit of their pod's labels or annotations.
    """

    repeats_stop: bool = False
    """As on a kubelet, a container is asked to stop once."""
    local_volumes: bool = False
    """If True, vknode keeps the pod's volumes in the state directory, and sets
    `Mount.local_path`. It can do so for the kinds configMap, secret, downwardAPI, projected,
    emptyDir and hostPath."""
    mounter_pid: int | None = None
    """With `local_volumes`: a process in the mount namespace where `local_path` is opened. If it
    would see a tmpfs that the agent mounts, Secrets, tokens and `medium: Memory` get one."""
    records_events: bool = True
    """If True, each container gets the Events Created, Started and Killing, as on a kubelet.
    False saves writes: a container gets Started once it shows as running, and the pod Killing."""
    skips_probes: bool = False
    """If True, probes and hooks pass at once, without a call of `perform`."""
    waits_for_claims: bool = False
    """If True, a pod starts only once its claims are bound. `local_volumes` implies that."""

    def skips_probes_of(self, manifest: Mapping[str, Any]) -> bool:
        """`skips_probes`, for one pod. While it is True, it is asked again after each edit."""
        return self.skips_probes

    async def open_sandbox(self, run: Run) -> Sequence[str] | Sandbox:
        """Make sure that what a pod's containers share exists, and return the pod's addresses.

        `run` stands for the whole pod. Called before each start, and when a pod is adopted.
        In a new sandbox, as after a reboot, init containers run again. vknode takes a sandbox
        for new if its addresses have changed, or by the `started_at` of a `Sandbox`.
        """
        return ()

    async def close_sandbox(self, run: Run) -> None:
        """Free what `open_sandbox` made, if anything. Every container has ended."""

    async def remove_sandbox(self, run: Run) -> None:
        """Drop what is left of a closed sandbox. Every container has been removed."""

    async def pull(self, run: Run, pod: Pod) -> None:
        """Get the container's image, before each start. An error shows as `ErrImagePull`."""

    async def perform(self, run: Run, handler: Mapping[str, Any]) -> str | None:
        """Carry out a probe or a hook. Return why it failed, or None; raise if you cannot tell.

        `handler` is as in the pod spec, with any `host` and `port` resolved. That of a probe also
        has `probe`: `startup`, `readiness` or `liveness`. By default, commands go through `exec`,
        and requests are made from the agent. It is cancelled when time is up.
        """
        try:
            await handlers.perform(self, run, handler)
        except handlers.Failed as failure:
            return str(failure) or "no answer"
        return None
