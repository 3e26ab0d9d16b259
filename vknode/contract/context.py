"""What vknode hands to a provider when it creates it. `backend/hosted.py` fills it in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from anyio.to_thread import run_sync

from vknode.system.trees import remove_tree

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


@dataclass(frozen=True, kw_only=True)
class Context:
    """This is a provider's view of its surroundings. vknode makes it; providers only read it."""

    config: Any
    """This is an instance of the provider's `Config`, validated from `--provider-config`."""
    node_addresses: tuple[str, ...]
    """The nodes advertise these IP addresses."""
    owner: str
    """This identifies the cluster, and stays the same across restarts."""
    cluster_domain: str = "cluster.local"
    """This is the DNS domain of the cluster's Services and pods."""
    log: "FilteringBoundLogger"
    """This is a structlog logger."""
    changed: Callable[[str], None]
    """Ask for the run with this key to be observed soon. It is safe from any thread."""
    node_changed: Callable[[str], None]
    """Ask for `describe_node` to be called again for this node. It is safe from any thread."""
    _event: Callable[[str, str, str, bool], None]
    _state_dir: Callable[[], Path]
    _nodes: Mapping[str, Mapping[str, Any] | None]
    _credentials: Callable[[], Sequence[Path]] = tuple
    """This lists the files that hold the agent's credentials and settings. It blocks."""
    _manages_nodes: bool = False
    """If True, others create the Nodes, as with `--manage-nodes`."""

    @property
    def node_names(self) -> tuple[str, ...]:
        """Return the provider's nodes. With `--manage-nodes`, they come and go."""
        return tuple(self._nodes)

    def node(self, name: str) -> Mapping[str, Any] | None:
        """Return one of those Nodes as the API server has it, if it exists. Never change it.

        When its annotations change, `describe_node` is called again.
        """
        return self._nodes.get(name)

    def event(self, key: str, reason: str, message: str, *, warning: bool = False) -> None:
        """Record an Event on the pod of the run with this key. It is safe from any thread."""
        self._event(key, reason, message, warning)

    async def remove_tree(self, path: Path) -> None:
        """Remove a directory of `state_dir`, whatever a workload has done to it.

        This follows no link and enters no mount. What cannot be removed is moved to
        `left-NAME` in `state_dir`, and logged.
        """
        if not await run_sync(remove_tree, path):
            left = await anyio.Path(path).rename(self.state_dir / f"left-{path.name}")
            self.log.warning("volumes.left_behind", path=str(left))

    @property
    def state_dir(self) -> Path:
        """Return a private directory that outlives the agent. The first call makes and locks it.

        Ask in `lifespan`: if it is another agent's, the FatalError then ends this one.
        If it has been removed since, it is made again.
        """
        return self._state_dir()
