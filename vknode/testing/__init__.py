"""Help for testing providers. Installing vknode also gives pytest a `control_plane` fixture."""

from typing import TYPE_CHECKING

from vknode.local.control_plane import ControlPlane
from vknode.testing.leader import wait_for_leader

if TYPE_CHECKING:
    from vknode.testing.conformance import Conformance
else:

    def __getattr__(name):
        # It brings in the Kubernetes client, which is too slow an import for every run of pytest.
        if name == "Conformance":
            from vknode.testing.conformance import Conformance

            return Conformance
        raise AttributeError(f"module 'vknode.testing' has no attribute {name!r}")


__all__ = ["Conformance", "ControlPlane", "wait_for_leader"]
