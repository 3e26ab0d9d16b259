"""The contract of a back end."""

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
    """Imports pydantic only when it is read, so that the pod worker can run without it."""

    def __get__(self, instance: object, owner: type) -> "type[BaseModel]":
        from vknode.contract.config import NoConfig

        return NoConfig


class BaseProvider(ABC):
    """What `Provider` and `ContainerRuntime` share. One instance serves all of an agent's nodes.

    Methods run on the agent's event loop and must not block it. Each call has a deadline, at
    which it is cancelled. Calls for one run never overlap, and any of them may be repeated.

    The methods from `logs` on serve users. They may overlap with any call, are cancelled when
    the user leaves, and get a run whose `container` is set.
    """

    Config: ClassVar["type[BaseModel]"] = cast("type[BaseModel]", _DefaultConfig())
    """The pydantic model of `--provider-config`."""
    volume_kinds: Collection[str] = ()
    """The kinds of volume that it can mount, as the pod spec spells them, or `"*"` among them for
    all. A pod with another kind waits, and says why. The default token mount needs none."""
    needs_files: bool = True
    """If False, volumes come with no files, and no token or pull secret is asked for."""
    single_node: bool = False
    """If True, an agent with several nodes is refused. Set it if the back end is one real pool."""
    enforces_capacity: bool = False
    """If True, a pod that does not fit or match the node fails, as on a kubelet. That concerns
    pods that name their node, since the scheduler checks the others."""
    poll_interval: float = 5
    """Seconds between calls of `observe` for runs that `context.changed` has not named."""
    min_poll_interval: float = 1
    """Without a hint from `context.changed`, `observe` is never called more often than this, even
    while runs are stopping. At its default it gives way to a shorter `poll_interval`."""
    max_concurrent_starts: int | None = 16
    """Calls of `start` in flight; None for any number. Waiting is not part of the deadline."""
    repeats_stop: bool = True
    """If False, a graceful `stop` that has returned is sent again only if the grace period shrinks
    or the agent restarts. The kill is always repeated."""
    idempotent_start: bool = False
    """Whether it is harmless to start a key again after a crash of the agent, whatever the back
    end has forgotten meanwhile. If not, vknode records each pod's start in the API first."""
    call_timeout: float = 120
    """The deadline of each call about runs, in seconds."""
    survives_outage: bool = False
    """Set it if runs go on while `ping` fails. New pods then stay away, and none is evicted: the
    Node stays Ready, and its `NetworkUnavailable` condition turns True with the cause."""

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
        """The state of each run, by key. A run that is left out keeps its last state."""

    @abstractmethod
    async def stop(self, run: Run, grace: float) -> State | None:
        """Have the run end within `grace` seconds; 0 means kill. Return its state, if known.

        Repeated until the run has ended (see `repeats_stop`), and also called for one that has
        ended by itself or that may never have existed.
        """

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        """Why this pod may not start here, if so. Asked before any of its Secrets is read."""
        return None

    async def update(self, run: Run, pod: Pod) -> None:  # noqa: B027
        """Take in a change to a live pod: its files, tokens, labels, annotations or images.

        `run` stands for the whole pod. Also called once for each pod adopted after a restart.
        """

    async def remove(self, run: Run) -> None:  # noqa: B027
        """Drop what is left of a stopped run, such as its logs."""

    async def discover(self) -> Iterable[Run]:
        """Every run in the back end, with key and handle. vknode stops only its own orphans."""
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
        """Describe a node. Called at start, on `context.node_changed`, and now and then."""
        return NodeDescription()

    def logs(self, run: Run, options: LogOptions) -> AsyncIterator[LogChunk]:
        """An async generator of the container's output, oldest first."""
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
        """The usage of a node, and of `runs`, which are its running containers."""
        raise NotImplementedError


class Provider(BaseProvider):
    """A back end that runs whole pods. Implement `start`, `observe` and `stop`.

    vknode applies the restart policy, by starting an ended run again under a new key.
    """

    runs_init_containers: bool = False
    """If False, a pod with init containers or sidecars waits, and says why."""
    runs_probes: bool = False
    """If False, a pod with probes or hooks runs, with a Warning that they are not carried out."""
    settling_time: float = 30
    """After a start with an unknown outcome, how many seconds `Gone` must last to be believed."""


def stop_interval(provider: BaseProvider) -> float:
    """The pause before `stop` is repeated. Calls for a run never overlap, so a poll must fit in."""
    return max(5, 1.5 * provider.min_poll_interval)


def overrides(provider: BaseProvider, method: str) -> bool:
    return getattr(type(provider), method) is not getattr(BaseProvider, method)
