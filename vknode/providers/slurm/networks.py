"""Which pods get a network of their own, and whether the site can make one.

A pod's annotation decides, and otherwise the config. The choice is stored with the job, so it holds
until the job ends.
"""

import math
from collections.abc import Mapping
from typing import Any

import anyio

from vknode.podspec.containers import containers_of
from vknode.providers.slurm.annotations import network_wish
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.formats.calls import LoginCalls
from vknode.providers.slurm.options import spans_tasks

_TRIAL_INTERVAL = 60


def gets_own_network(config: SlurmConfig, manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod that is submitted now gets a network of its own.

    The tasks of one pod must reach each other across nodes, so such a pod never does.
    """
    network = _wish_of(manifest) or config.network
    if network == "host" or manifest["spec"].get("hostNetwork"):
        return False
    return not spans_tasks(config, manifest)


def network_refusal(config: SlurmConfig, manifest: Mapping[str, Any]) -> str | None:
    """Say why a pod cannot have the network that it asks for, or that it would get."""
    if gets_own_network(config, manifest):
        for spec in containers_of(manifest):
            if any(port.get("hostPort") for port in spec.get("ports", ())):
                return "hostPort is not supported with `network: pod`: use a Service or hostNetwork"
    elif _wish_of(manifest) == "pod":
        return "slurm.vknode/network: pod goes neither with hostNetwork nor with several tasks"
    return None


def _wish_of(manifest: Mapping[str, Any]) -> str | None:
    return network_wish(manifest["metadata"].get("annotations", {}))


class NetworkTrial:
    """This tries a pod's network on the login node, so that no job waits for one in vain."""

    def __init__(self, calls: LoginCalls) -> None:
        self._calls = calls
        self._one_at_a_time = anyio.Lock()
        self._lack: str | None = None
        self._due = -math.inf

    async def lack(self) -> str | None:
        """Return what the site lacks, or None. A failed trial is repeated after a while."""
        async with self._one_at_a_time:
            if anyio.current_time() >= self._due:
                self._lack = await self._calls.why_no_pod_network()
                self._due = anyio.current_time() + (_TRIAL_INTERVAL if self._lack else math.inf)
        return self._lack
