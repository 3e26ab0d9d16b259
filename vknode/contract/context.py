"""What vknode hands to a provider."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio
from anyio.to_thread import run_sync

from vknode.trees import remove_tree

if TYPE_CHECKING:
    from structlog.typing import FilteringBoundLogger


@dataclass(frozen=True, kw_only=True)
class Context:
    """A provider's surroundings. vknode makes it; providers only read it."""

    config: Any
    """An instance of the provider's `Config`, validated from `--provider-config`."""
    node_addresses: tuple[str, ...]
    """The IP addresses that the nodes advertise."""
    owner: str
    """Identifies the cluster, and stays the same across restarts."""
    cluster_domain: str = "cluster.local"
    """The DNS domain of the cluster's Services and pods."""
    log: "FilteringBoundLogger"
    """A structlog logger."""
    changed: Callable[[str], None]
    """Ask for the run with this key to be observed soon. Safe from any thread."""
    node_changed: Callable[[str], None]
    """Ask for `describe_node` to be called again for this node. Safe from any thread."""
    _event: Callable[[str, str, str, bool], None]
    _state_dir: Callable[[], Path]
    _nodes: Mapping[str, Mapping[str, Any] | None]

    @property
    def node_names(self) -> tuple[str, ...]:
        """The nodes that this provider manages. With `--manage-nodes`, they come and go."""
        return tuple(self._nodes)

    def node(self, name: str) -> Mapping[str, Any] | None:
        """One of those Nodes as the API server has it, if it exists. Never change it.

        When its annotations change, `describe_node` is called again.
        """
        return self._nodes.get(name)

    def event(self, key: str, reason: str, message: str, *, warning: bool = False) -> None:
        """Record an Event on the pod of the run with this key. Safe from any thread."""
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
        """A private directory that outlives the agent, made and locked when it is first asked for.

        Ask in `lifespan`: if it is another agent's, the FatalError then ends this one.
        If it has been removed since, it is made again.
        """
        return self._state_dir()
