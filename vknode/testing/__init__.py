"""Help for testing providers, and whatever else needs a cluster.

`Conformance` tests a provider with no cluster: start with `conformance`, and go on to `rig` and
`checks`. `ControlPlane` is a real cluster with no nodes, and `DevCluster` is one with Ready nodes.
Installing vknode also gives pytest those two as the fixtures `control_plane` and `dev_cluster`,
which `plugin` defines. So every run of pytest imports this package, and that must stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vknode.dev.control_plane.plane import ControlPlane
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
        module = import_module(f"{__name__}.{_LAZY[name]}")
        return getattr(module, name)


__all__ = ["Conformance", "ControlPlane", "DevCluster", "wait_for_leader"]
