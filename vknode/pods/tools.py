"""What every step of a reconcile works with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vknode.concurrency.controller import Controller
from vknode.contract.state import State
from vknode.kube.objects import Object
from vknode.pods.entry import PodEntry
from vknode.pods.poller import Poller
from vknode.pods.resolve.resolver import Resolver
from vknode.pods.status.publisher import Publisher
from vknode.provider_client import ProviderClient


@dataclass(frozen=True, kw_only=True)
class PodOptions:
    workers: int
    resync_period: float
    host_addresses: Sequence[str]
    taint_keys: frozenset[str]


@dataclass(frozen=True, kw_only=True)
class Tools:
    provider: ProviderClient
    controller: Controller[str]
    observer: Poller
    publisher: Publisher
    resolver: Resolver
    find_node: Callable[[str], Object | None]
    options: PodOptions

    def saw(self, pod: PodEntry, state: State) -> None:
        pod.saw(state, self.provider.declared.settling_time)
