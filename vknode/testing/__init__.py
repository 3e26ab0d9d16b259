"""Help for testing. Installing vknode also gives pytest `control_plane` and `dev_cluster`."""

from importlib import import_module
from typing import TYPE_CHECKING

from vknode.local.control_plane import ControlPlane
from vknode.testing.leader import wait_for_leader

if TYPE_CHECKING:
    from vknode.testing.conformance import Conformance
    from vknode.testing.dev_cluster import DevCluster
else:
    # They bring in the Kubernetes client, which is too slow an import for every run of pytest.
    _LAZY = {"Conformance": "conformance", "DevCluster": "dev_cluster"}

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'vknode.testing' has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = ["Conformance", "ControlPlane", "DevCluster", "wait_for_leader"]
