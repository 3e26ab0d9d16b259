"""Commands in a running container: those of probes, and those of `kubectl exec`."""

from tests.shared.commands import *  # noqa: F403
