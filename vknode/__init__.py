"""vknode makes anything a Kubernetes node. The names in `__all__` are its public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from vknode.concurrency.broadcast import Broadcast
from vknode.contract.access import LogChunk, LogOptions, Stats, Streams, Usage
from vknode.contract.context import Context
from vknode.contract.node import NodeCondition, NodeDescription
from vknode.contract.pod import Container, File, Mount, Pod, PullCredential, Volume
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.contract.runtime import ContainerRuntime
from vknode.contract.state import (
    Ended,
    Gone,
    PermanentError,
    RetryLater,
    Running,
    Sandbox,
    State,
    Waiting,
)
from vknode.errors import ConfigError, FatalError
from vknode.podspec.images import image_repository
from vknode.podspec.label_selector import LabelSelector
from vknode.podspec.values import parse_quantity

if TYPE_CHECKING:
    from vknode.agent import serve
    from vknode.contract.guards import Guards
    from vknode.providers.mock import MockProvider
    from vknode.settings.model import Settings
else:
    # These need pydantic or the Kubernetes client, which are slow to import, and which the pod
    # worker must be able to do without.
    _LAZY = {
        "Guards": "vknode.contract.guards",
        "MockProvider": "vknode.providers.mock",
        "Settings": "vknode.settings.model",
        "serve": "vknode.agent",
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'vknode' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)

    def __dir__():
        return [*globals(), *_LAZY]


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
    "LabelSelector",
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
    "Sandbox",
    "Settings",
    "State",
    "Stats",
    "Streams",
    "Usage",
    "Volume",
    "Waiting",
    "image_repository",
    "parse_quantity",
    "serve",
]
