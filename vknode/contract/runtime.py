"""The contract of a back end that runs single containers. `containers/` drives it.

What it shares with a back end that runs whole pods is in `provider.py`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vknode.containers.probes import handlers
from vknode.containers.probes.verdicts import CheckFailed
from vknode.contract.pod import Pod
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.contract.state import Sandbox


class ContainerRuntime(BaseProvider):
    """This is a back end that starts and stops single containers.

    Implement `start`, `observe` and `stop`.

    A run is one attempt at the container `pod.container(run.container)`. Starting a key that
    exists must return its state and create nothing, and a run must exist until it is removed.
    `stop` asks and returns at once. A PermanentError counts as an exit with 128. vknode adds init
    containers, sidecars, restarts with back-off, probes, hooks and the order of stopping.
    Containers are observed soon after an edit of their pod's labels or annotations.
    """

    local_volumes: bool = False
    """If True, vknode keeps the pod's volumes in the state directory, and sets
    `Mount.local_path`. It can do so for the kinds configMap, secret, downwardAPI, projected,
    emptyDir and hostPath."""
    mounter_pid: int | None = None
    """A runtime with `local_volumes` names a process that opens `local_path` as it does. If that
    would see a tmpfs that the agent mounts, Secrets, tokens and `medium: Memory` get one."""
    disks: Sequence[Path] = ()
    """A runtime with `local_volumes` lists the directories that hold its containers. The node
    has DiskPressure while the disk of one, or of the state directory, is nearly full."""
    records_events: bool = True
    """If True, each container gets the Events Created, Started and Killing, as on a kubelet.
    False saves writes: a container gets Started once it shows as running, and the pod Killing."""
    skips_probes: bool = False
    """If True, probes and hooks pass at once, without a call of `perform`."""
    waits_for_claims: bool = False
    """If True, a pod starts only once its claims are bound. `local_volumes` implies that."""

    _may_resize: bool = True
    """If False, the runtime does not resize its pods, although it has the method."""

    def skips_probes_of(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether this pod's probes and hooks pass at once. If so, each edit asks again."""
        return self.skips_probes

    async def open_sandbox(self, run: Run) -> Sequence[str] | Sandbox:
        """Make sure that what a pod's containers share exists, and return the pod's addresses.

        `run` stands for the whole pod. This is called before each start, and on adoption.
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

    async def resize(self, run: Run, pod: Pod) -> None:
        """Give a running container the requests and limits that it has in `pod`, or raise.

        vknode has checked that they fit the node, and itself restarts a container whose
        `resizePolicy` asks for that. An error shows in the pod's status, and the call is repeated.
        Without this method, every resize is `Infeasible`.
        """
        raise NotImplementedError

    async def disk_usage(self, run: Run) -> int:
        """Return the bytes of a container's writable layer and log, if `local_volumes` is set.

        It is called every few seconds if the pod has an `ephemeral-storage` limit. vknode adds the
        pod's emptyDirs, and evicts a pod that is over its limit.
        """
        return 0

    async def _measure_locked(self, run: Run, path: Path) -> int:
        """Return the bytes in a volume that has directories of another user's, if you can tell."""
        return 0

    async def _empty_locked(self, run: Run, path: Path) -> None:
        """Remove what is in a directory of volumes that the agent itself could not empty."""

    def _host_roots(self) -> Sequence[Path] | None:
        """Return the only directories in which host volumes may be, if the guards name any."""
        of_guards = getattr(self.context.config, "_host_roots", None)
        return of_guards() if of_guards else None

    async def _wait_for_network(self, run: Run) -> None:
        """Return once a container may use the `_name_server` of the pod's open sandbox.

        This has no deadline but your own. Other calls about the pod go on meanwhile.
        """

    def _shares_memory(self, pod: Pod) -> bool:
        """Say whether vknode must give the pod's containers a common `/dev/shm`."""
        return False

    async def perform(self, run: Run, handler: Mapping[str, Any]) -> str | None:
        """Carry out a probe or a hook. Return why it failed, or None; raise if you cannot tell.

        `handler` is as in the pod spec, with any `host` and `port` resolved. That of a probe also
        has `probe`: `startup`, `readiness` or `liveness`. By default, commands go through `exec`,
        and requests are made from the agent. It is cancelled when time is up.
        """
        try:
            await handlers.perform(self, run, handler)
        except CheckFailed as failure:
            return str(failure) or "no answer"
        return None
