"""Which pods have a network of their own, and whether this host can make one.

The config decides for a new pod. A pod that has begun keeps its kind of network until it ends,
whatever the config of a later agent says. The state directory is the record of that: a pod with its
own network has a gateway's socket there, and any other has only containers.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import anyio

from vknode.contract.network import NetworkConfig
from vknode.contract.run import parse_key, pod_stem
from vknode.podspec.containers import containers_of

_TRIAL_INTERVAL = 30


class PodNetworks:
    """This knows the network of each pod of one agent. `owner` identifies the cluster."""

    def __init__(
        self, config: NetworkConfig, owner: str, why_not: Callable[[], Awaitable[str | None]]
    ) -> None:
        """`why_not` tries to make a pod's network, and returns what the host lacks for it."""
        self._why_not = why_not
        self._config = config
        self._owner = owner
        self._begun: dict[str, bool] = {}  # by a pod's stem, this says whether it has its own
        self._lack: str | None = None

    def is_own(self, manifest: Mapping[str, Any]) -> bool:
        """Say whether a pod has a network of its own, or is going to get one."""
        recorded = self._begun.get(self._stem_of(manifest))
        if recorded is not None:
            return recorded
        if manifest.get("status", {}).get("podIP"):  # only the host's address is ever published
            return False
        return self._config.gives_own_network(manifest)

    def record(self, keys: Iterable[str], *, is_own: bool) -> None:
        """Note the network of the pods to which these keys belong."""
        for parts in filter(None, map(parse_key, keys)):
            self._begun[parts.stem] = is_own

    def forget(self, key: str) -> None:
        parts = parse_key(key)
        if parts:
            self._begun.pop(parts.stem, None)

    def refusal(self, manifest: Mapping[str, Any]) -> str | None:
        """Say why a pod that has not begun cannot have the network that it would get."""
        if self._stem_of(manifest) in self._begun or not self.is_own(manifest):
            return None
        if self._lack:
            return f"this host cannot give it a network of its own: {self._lack}"
        for spec in containers_of(manifest):
            if any(port.get("hostPort") for port in spec.get("ports", ())):
                return "hostPort is not supported with `network: pod`: use a Service or hostNetwork"
        return None

    async def try_once(self) -> None:
        """Find out whether this host can make a pod's network, if the config asks for that."""
        if self._config.network == "pod":
            self._lack = await self._why_not()

    async def try_until_it_works(self) -> None:
        """Repeat a trial that has failed, since the host may be mended while the agent runs."""
        while self._lack:
            await anyio.sleep(_TRIAL_INTERVAL)
            await self.try_once()

    def _stem_of(self, manifest: Mapping[str, Any]) -> str:
        node = manifest["spec"].get("nodeName", "")
        return pod_stem(self._owner, node, manifest["metadata"].get("uid", ""))
