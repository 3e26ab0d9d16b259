"""Gathering what a pod refers to, and knowing when to look at it again.

This does the reading, and `inputs.py` then builds the `Pod` from what was read.

Volumes belong to the pod, and must all resolve. Variables belong to a container, and must resolve
only when it starts. A container whose variables must resolve now is called *required*. Where the
back end runs whole pods, every container starts with the pod, so all are required.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias, TypeVar, TypeVarTuple

import anyio

from vknode.backend.client import ProviderClient
from vknode.contract.pod import Pod
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object
from vknode.pods.resolve import claims, env, pull, trust_bundles, volumes
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.drivers import check_drivers
from vknode.pods.resolve.inputs import Inputs
from vknode.pods.resolve.services import ServiceLinks
from vknode.pods.resolve.sources import (
    Contents,
    Data,
    Reference,
    Sources,
    VolumeNotReady,
    VolumeRefused,
)
from vknode.pods.resolve.tokens import Token, TokenSpec, fresh_token
from vknode.podspec.containers import containers_of
from vknode.podspec.names import ClusterDNS, HostsEntry
from vknode.system import clock
from vknode.telemetry import traces

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
_Objects: TypeAlias = dict[Reference, Data | None]

_FRESH = 1  # starts within so many seconds share one read of an object
_CACHE_LAG = 1.5  # seconds that the API server's own caches may take to learn of a new pod
_CACHE_RETRY = 0.1


@dataclass(slots=True)
class Needs:
    """This is what one pod has been given so far, and when that must be looked at again."""

    born: float = field(default_factory=clock.monotonic)
    not_before: float = field(default_factory=clock.monotonic)
    """A copy of an object that was read before this time is too old for the pod."""
    refresh_at: float = 0
    services: int | None = None
    """The pod was given this version of the Services. It is None if the pod also reads objects."""
    last_seen: dict[Reference, Data] = field(default_factory=dict)
    tokens: dict[TokenSpec, Token] = field(default_factory=dict)
    claims: dict[str, Object] = field(default_factory=dict)
    """This has the hostPath or local volume that each claim is bound to, by volume name."""
    trust_bundles: dict[str, bytes] = field(default_factory=dict)


class Resolver:
    """Turns manifests into `Pod`s. A reference that fails raises Unresolvable or ApiError."""

    def __init__(
        self,
        connection: Connection,
        provider: ProviderClient,
        host_addresses: Sequence[str],
        cluster_dns: ClusterDNS,
        api_server: tuple[str, int] | None,
        peers_in: Callable[[str], Awaitable[Sequence[HostsEntry]]],
    ) -> None:
        self._client = connection.requests
        self._sources = Sources(connection.requests)
        self._links = ServiceLinks(connection.watches, api_server)
        self._provider = provider
        self._capabilities = provider.capabilities
        self._host_addresses = host_addresses
        self._cluster_dns = cluster_dns
        self._peers_in = peers_in
        self.services = self._links.index

    def expire(self, pods: Iterable[Needs]) -> None:
        """Have the objects that these pods refer to read anew."""
        self._sources.forget_unused()
        for needs in pods:
            has_overdue_token = any(token.is_due for token in needs.tokens.values())
            if has_overdue_token or needs.services != self._links.version:
                needs.not_before = clock.monotonic()
                needs.refresh_at = 0

    async def for_pod(self, manifest: Object, node: Object, needs: Needs, *, starting: bool) -> Pod:
        """Resolve a pod for its start or for an update, and note when to do so again."""
        names = [spec["name"] for spec in containers_of(manifest)]
        required = () if self._capabilities.resolves_each_container else names
        not_before = needs.not_before
        with traces.span("resolve"):
            inputs = await self._gather(manifest, node, needs, names, required, starting=starting)
            pod = self._build(inputs, needs, addresses=())
        reads_objects = inputs.contents.objects or needs.trust_bundles
        needs.services = None if reads_objects else self._links.version
        if needs.not_before == not_before:  # or else it has expired again meanwhile
            refresh_times = (token.refresh_at for token in needs.tokens.values())
            needs.refresh_at = min(refresh_times, default=math.inf)
        return pod

    async def for_container(
        self, manifest: Object, node: Object, needs: Needs, name: str, addresses: Sequence[str]
    ) -> Pod:
        """Resolve a pod for the start of one container, or of none if `name` is empty."""
        with traces.span("resolve"):
            inputs = await self._gather(manifest, node, needs, [name], [name], starting=True)
            return self._build(inputs, needs, addresses)

    async def _gather(
        self,
        manifest: Object,
        node: Object,
        needs: Needs,
        wanted: Collection[str],
        required: Collection[str],
        *,
        starting: bool,
    ) -> Inputs:
        """Read all that the pod refers to. A start reads afresh for `wanted` containers."""
        not_before = needs.not_before
        if starting:
            not_before = max(not_before, clock.monotonic() - _FRESH)
        needs_files = self._provider.capabilities_for(manifest).needs_files
        mounted = self._mounted_volumes(manifest)
        objects: _Objects = {}
        try:
            await self._gather_claims(manifest, node, mounted, needs, starting=starting)
            if needs_files:
                objects = await _authorized(
                    needs, self._read_volumes, manifest, mounted, needs, not_before
                )
        except ApiError as error:
            raise VolumeNotReady(str(error)) from error
        objects |= await _authorized(
            needs, self._read_variables, manifest, needs, wanted, required, not_before
        )

        peers: Sequence[HostsEntry] = ()
        if self._capabilities.names_peers:
            peers = await self._peers_in(manifest["metadata"]["namespace"])

        allocatable = node["status"].get("allocatable", {})
        contents = Contents(objects, needs.last_seen)
        env_contents = contents
        if objects:
            provider = self._provider.provider
            all_optional = provider._ignores_missing(manifest)
            contents = replace(contents, all_optional=all_optional, hint=provider._hint_for_missing)
            # A start must not get a variable from an object that has been deleted. An update may.
            stand_ins = {} if starting else needs.last_seen
            env_contents = replace(contents, last_seen=stand_ins).for_variables()
        has_own_network = self._capabilities.has_pod_network and self._provider.has_own_network(
            manifest
        )
        return Inputs(
            contents=contents,
            env_contents=env_contents,
            tokens={spec: token.text for spec, token in needs.tokens.items()},
            services=self._links.of(manifest, has_own_network=has_own_network),
            downward=Downward(manifest, allocatable, self._host_addresses),
            volumes=[needs.claims.get(volume["name"], volume) for volume in mounted],
            with_files=needs_files,
            required=required,
            starting=starting,
            cluster_dns=self._cluster_dns,
            trust_bundles=needs.trust_bundles,
            reads_env_files=self._capabilities.reads_env_files,
            peers=peers,
            read_at=clock.monotonic(),
        )

    def _mounted_volumes(self, manifest: Object) -> list[Object]:
        capabilities = self._provider.capabilities_for(manifest)
        specs = manifest["spec"].get("volumes", ())
        mounted = [spec for spec in specs if volumes.mountable(spec, capabilities.volume_kinds)]
        if (
            capabilities.local_volumes
            or capabilities.mounts_claims
            or capabilities.waits_for_claims
        ):
            in_use = volumes.in_use(manifest)  # a kubelet passes over the others too
            return [spec for spec in mounted if spec["name"] in in_use]
        return mounted

    async def _gather_claims(
        self, manifest: Object, node: Object, mounted: list[Object], needs: Needs, *, starting: bool
    ) -> None:
        capabilities = self._provider.capabilities_for(manifest)
        # A back end that restarts containers by itself needs the claims in every update.
        if capabilities.mounts_claims or (capabilities.local_volumes and starting):
            await _authorized(needs, self._read_claims, manifest, node, mounted, needs)
        elif capabilities.waits_for_claims and starting:
            for volume in filter(claims.is_claim, mounted):
                await _authorized(needs, claims.bound_claim, self._client, manifest, volume)
            if capabilities.simulates:
                await _authorized(needs, check_drivers, self._client, manifest, mounted)

    async def _read_claims(
        self, manifest: Object, node: Object, mounted: list[Object], needs: Needs
    ) -> None:
        """Find what the claims are bound to, and ask the provider about that as about hostPaths."""
        bound = dict(needs.claims)  # a binding never changes
        for volume in filter(claims.is_claim, mounted):
            name = volume["name"]
            if name not in bound:
                bound[name] = await claims.bound_volume(self._client, manifest, node, volume)
        if not bound:
            return
        actual = [bound.get(volume["name"], volume) for volume in manifest["spec"]["volumes"]]
        spec = manifest["spec"] | {"volumes": [claims.as_host_path(volume) for volume in actual]}
        why = self._provider.refusal(manifest | {"spec": spec})
        if why:
            raise VolumeRefused(f"a claim is bound to a path of the host, and {why}")
        needs.claims |= bound

    async def _read_volumes(
        self, manifest: Object, mounted: list[Object], needs: Needs, not_before: float
    ) -> _Objects:
        """Renew the volumes' tokens where needed, and read their ConfigMaps and Secrets."""
        token_specs = {spec for volume in mounted for spec in volumes.token_specs(volume)}
        for spec in token_specs:
            old = needs.tokens.get(spec)
            needs.tokens[spec] = await fresh_token(self._client, manifest, spec, old)
        namespace = manifest["metadata"]["namespace"]
        objects = {}
        for volume in mounted:
            for projection in volumes.trust_bundle_projections(volume):
                await trust_bundles.read_into(needs.trust_bundles, self._client, projection)
            for reference in volumes.references(volume):
                objects[reference] = await self._sources.read(namespace, reference, not_before)
        return objects

    async def _read_variables(
        self,
        manifest: Object,
        needs: Needs,
        wanted: Collection[str],
        required: Collection[str],
        not_before: float,
    ) -> _Objects:
        """Read what variables and image pulls refer to. Only a required read may raise."""
        needs_files = self._provider.capabilities_for(manifest).needs_files
        needed = pull.references(manifest) if needs_files else []
        optional: dict[Reference, float] = {}  # with how new each copy must be
        for spec in containers_of(manifest):
            for reference in env.references(spec):
                if spec["name"] in required:
                    needed.append(reference)
                elif spec["name"] in wanted:
                    optional[reference] = not_before
                else:
                    optional.setdefault(reference, needs.not_before)

        namespace = manifest["metadata"]["namespace"]
        objects = {}
        for reference in needed:
            objects[reference] = await self._sources.read(namespace, reference, not_before)
        for reference, oldest in optional.items():
            if reference not in objects:
                with suppress(ApiError):
                    objects[reference] = await self._sources.read(namespace, reference, oldest)
        return objects

    def _build(self, inputs: Inputs, needs: Needs, addresses: Sequence[str]) -> Pod:
        """Build the pod, and remember every key that it has had, in case one is deleted later."""
        pod = inputs.build(addresses)
        for reference, data in inputs.contents.objects.items():
            if data is None:
                continue
            old = needs.last_seen.get(reference, {})
            has_every_old_key = old.keys() <= data.keys()
            needs.last_seen[reference] = data if has_every_old_key else old | data
        return pod


async def _authorized(needs: Needs, read: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
    """Read again while a refusal may only mean that the API server has yet to cache the pod.

    Until it has, the Node authorizer answers 403, and NodeRestriction refuses a token with 404.
    """
    while True:
        try:
            return await read(*arguments)
        except ApiError as error:
            if error.code not in (403, 404) or clock.monotonic() > needs.born + _CACHE_LAG:
                raise
        await anyio.sleep(_CACHE_RETRY)
