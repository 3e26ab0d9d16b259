"""The contract of a back end: `BaseProvider`, and `Provider` for one that runs whole pods.

`runtime.py` has the other kind. vknode calls both through `backend/client.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, ClassVar, cast

from anyio.abc import ByteStream

from vknode.contract.access import LogChunk, LogOptions, Stats, Streams
from vknode.contract.context import Context
from vknode.contract.node import NodeDescription
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import State

if TYPE_CHECKING:
    from pydantic import BaseModel


class _DefaultConfig:
    """Imports pydantic only when `Config` is read, so that Slurm jobs can do without it."""

    def __get__(self, instance: object, owner: type) -> "type[BaseModel]":
        from vknode.contract.config import NoConfig

        return NoConfig


class BaseProvider(ABC):
    """This is what `Provider` and `ContainerRuntime` share. One instance serves all of the nodes.

    The attributes declare what the back end can do. Set them on the class or in `__init__`: vknode
    reads them once, when that has returned.

    Methods run on the agent's event loop and must not block it. Each call has a deadline, at
    which it is cancelled. Calls for one run never overlap, and any of them may be repeated.

    The methods from `logs` on serve users. They may overlap with any call, are cancelled when
    the user leaves, and get a run whose `container` is set.
    """

    Config: ClassVar["type[BaseModel]"] = cast("type[BaseModel]", _DefaultConfig())
    """This is the pydantic model of `--provider-config`."""
    volume_kinds: Collection[str] = ()
    """The back end can mount these kinds of volume, as the pod spec spells them. `"*"` stands for
    all. A pod with another kind waits, and says why. The default token mount needs none."""
    needs_files: bool = True
    """If False, volumes come with no files, and no token or pull secret is asked for."""
    single_node: bool = False
    """If True, an agent with several nodes is refused. Set it if the back end is one real pool."""
    enforces_capacity: bool = False
    """If True, a pod that does not fit or match the node fails, as on a kubelet. That concerns
    pods that name their node, since the scheduler checks the others."""
    simulates: bool = False
    """Set it if pods only seem to run. A tainted node then takes only pods that tolerate its taint
    by key, so that real work which tolerates everything is never reported as done."""
    poll_interval: float = 5
    """A run that `context.changed` does not name is observed every so many seconds."""
    min_poll_interval: float | None = None
    """Without a hint from `context.changed`, `observe` is never called more often than this, even
    while runs are stopping. None stands for 1 s, or for `poll_interval` if that is shorter."""
    max_concurrent_starts: int | None = 16
    """At most so many calls of `start` are in flight, or any number if it is None. The wait for a
    turn is not part of a call's deadline."""
    idempotent_start: bool = False
    """Set it if it is harmless to start a key again after a crash of the agent, whatever the back
    end has forgotten meanwhile. Otherwise vknode records each pod's start in the API first."""
    settling_time: float = 30
    """A new run may take so many seconds to show in `observe`. Until a run has been observed
    once, `Gone` is not believed for so long. Set 0 if the back end's answers are never stale."""
    call_timeout: float = 120
    """Each call about runs is cancelled after so many seconds."""
    survives_outage: bool = False
    """Set it if runs go on while `ping` fails. New pods then stay away, and none is evicted: the
    Node stays Ready, and its `NetworkUnavailable` condition turns True with the cause. Pods
    that run to completion also outlast any outage of the agent, if it may patch pods."""

    _mounts_claims: bool = False
    """If True, a claim comes as the hostPath or local volume that it is bound to."""
    _names_peers: bool = False
    """If True, pods have no cluster DNS, and get the names of their peers in `Pod._peers`."""
    _service_namespaces: Collection[str] = ()
    """A pod with a network of its own may also call the Services of these namespaces."""
    _runs_as_kubelet: bool = False
    """If True, whatever runs a whole pod also carries out `fileKeyRef` and restart rules."""
    _delegate: "BaseProvider | None" = None
    """The pods that `_delegates` picks are treated as this other provider's declarations ask."""
    _hint_for_missing: str = ""
    """This is added to the message of a pod that waits for a Secret or a ConfigMap."""

    context: Context

    def __init__(self, context: Context) -> None:
        """Do no I/O here: that belongs in `lifespan`."""
        self.context = context

    @abstractmethod
    async def start(self, run: Run, pod: Pod) -> State:
        """Create the run under `run.key`. There is no need to wait until it runs.

        Raise RetryLater or PermanentError only if nothing was created. After any other error,
        vknode allows for both outcomes.
        """

    @abstractmethod
    async def observe(self, runs: Sequence[Run]) -> Mapping[str, State]:
        """Return the state of each run, by key. A run that is left out keeps its last state."""

    @abstractmethod
    async def stop(self, run: Run, grace: float) -> State | None:
        """Have the run end within `grace` seconds; 0 means kill. Return its state, if known.

        A graceful stop is sent again only if the grace period shrinks or the agent restarts. The
        kill is repeated until the run has ended. This is also called for a run that has ended by
        itself, or that may never have existed.
        """

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        """Say why this pod may not start here, if so. None of its Secrets has been read yet.

        If `Config` is based on `Guards`, this is asked only about the pods that they let in.
        """
        return None

    async def update(self, run: Run, pod: Pod) -> None:  # noqa: B027
        """Take in a change to a live pod: its files, tokens, labels, annotations or images.

        `run` stands for the whole pod. This is also called once for each pod that is adopted.
        """

    async def remove(self, run: Run) -> None:  # noqa: B027
        """Drop what is left of a stopped run, such as its logs."""

    async def discover(self) -> Iterable[Run]:
        """List every run in the back end, by key and handle. vknode stops only its own orphans."""
        return ()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        """Hold clients and background tasks. Every other method is called inside this.

        If it fails, the node turns NotReady and it is entered again, with back-off. Leaving it
        must not stop any run.
        """
        yield

    async def ping(self) -> None:  # noqa: B027
        """Raise if the back end does not work. The message becomes the Node's reason."""

    async def describe_node(self, name: str) -> NodeDescription:
        """Describe a node. It is asked at start, on `context.node_changed`, and now and then."""
        return NodeDescription()

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        """Yield the container's output, oldest first. Write this as an async generator."""
        raise NotImplementedError

    async def exec(self, run: Run, command: Sequence[str], streams: Streams) -> int:
        """Run a command in the container and return its exit code. If cancelled, end it."""
        raise NotImplementedError

    async def attach(self, run: Run, streams: Streams) -> None:
        """Join the streams to the container's own, until it ends."""
        raise NotImplementedError

    async def port_forward(self, run: Run, port: int) -> ByteStream:
        """Connect to a TCP port of the pod. `run` stands for the whole pod."""
        raise NotImplementedError

    async def stats(self, node: str, runs: Sequence[Run]) -> Stats:
        """Return the usage of a node, and of `runs`, which are its running containers."""
        raise NotImplementedError

    def _why_refused(self, manifest: Mapping[str, Any]) -> str | None:
        """Return the reason of the guards, if `Config` has them, or else that of `refusal`."""
        has_guards = getattr(self.Config, "_has_guards", False)
        forbidden: str | None = self.context.config.refusal(manifest) if has_guards else None
        return forbidden or self.refusal(manifest)

    def _delegates(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod is left to `_delegate`. The answer may not change once it has begun."""
        return False

    def _ignores_missing(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod starts without those of its Secrets and ConfigMaps that are missing."""
        return False

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod gets the network of `host/network/`, and so needs the agent's relay."""
        return False

    async def _why_no_pod_network(self) -> str | None:
        """Try to make such a network. Return what the back end lacks for it, or None."""
        raise NotImplementedError

    async def _open_gateway(self, run: Run) -> ByteStream:
        """Connect to the gateway of such a pod. Raise ConnectionError at once if it has none."""
        raise NotImplementedError


class Provider(BaseProvider):
    """This is a back end that runs whole pods. Implement `start`, `observe` and `stop`.

    vknode applies the restart policy, by starting an ended run again under a new key.
    """

    runs_init_containers: bool = False
    """If False, a pod with init containers or sidecars waits, and says why."""
    runs_probes: bool = False
    """If False, a pod with probes or hooks runs, with a Warning that they are not carried out."""
