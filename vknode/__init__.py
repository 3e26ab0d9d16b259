"""vknode makes anything a Kubernetes node. The names in `__all__` are its public API."""

from typing import TYPE_CHECKING

from vknode.concurrency.broadcast import Broadcast
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams, Usage
from vknode.contract.context import Context
from vknode.contract.guards import Guards
from vknode.contract.node import NodeCondition, NodeDescription
from vknode.contract.pod import Container, File, Mount, Pod, PullCredential, Volume
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, PermanentError, RetryLater, Running, State, Waiting
from vknode.errors import ConfigError, FatalError
from vknode.providers.mock import MockProvider
from vknode.runtime.base import ContainerRuntime
from vknode.settings.model import Settings

if TYPE_CHECKING:
    from vknode.agent import serve
else:

    def __getattr__(name):
        # `serve` brings in the Kubernetes client, which takes longer to import than all the rest.
        if name == "serve":
            from vknode.agent import serve

            return serve
        raise AttributeError(f"module 'vknode' has no attribute {name!r}")


__all__ = [
    "Broadcast",
    "ConfigError",
    "Container",
    "ContainerRuntime",
    "Context",
    "Ended",
    "FatalError",
    "File",
    "Gone",
    "Guards",
    "LogChunk",
    "LogOptions",
    "MockProvider",
    "Mount",
    "NodeCondition",
    "NodeDescription",
    "PermanentError",
    "Pod",
    "Provider",
    "PullCredential",
    "RetryLater",
    "Run",
    "Running",
    "Settings",
    "State",
    "Stats",
    "Streams",
    "Usage",
    "Volume",
    "Waiting",
    "serve",
]
