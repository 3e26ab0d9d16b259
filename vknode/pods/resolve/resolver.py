"""Gathering what a pod refers to, and knowing when to look at it again.

Volumes belong to the pod, and must all resolve. Variables belong to a container, and must resolve
only when it starts. For a whole-pod provider, every container starts with the pod.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar, TypeVarTuple

import anyio

from vknode.contract.pod import ClusterDNS, Pod, containers_of
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object
from vknode.pods.resolve import claims, env, pull, volumes
from vknode.pods.resolve.downward import Downward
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
from vknode.provider_client import ProviderClient

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_FRESH = 1  # starts within so many seconds share one read of an object
_CACHE_LAG = 1.5  # seconds that the API server's own caches may take to learn of a new pod


@dataclass(slots=True)
class Needs:
    """What one pod has been given so far, and when that must be looked at again."""

    born: float = field(default_factory=anyio.current_time)
    not_before: float = field(default_factory=anyio.current_time)
    refresh_at: float = 0
    services: int | None = None
    """The version of the Services that it was given, if it needs nothing else that can change."""
    last_seen: dict[Reference, Data] = field(default_factory=dict)
    tokens: dict[TokenSpec, Token] = field(default_factory=dict)
    claims: dict[str, Object] = field(default_factory=dict)
    """What the provider has accepted in their place, by volume. A binding never changes."""


class Resolver:
    """Its methods raise Unresolvable or ApiError."""

    def __init__(
        self,
        connection: Connection,
        provider: ProviderClient,
        hosts: Sequence[str],
        cluster_dns: ClusterDNS,
        api_server: tuple[str, int] | None,
    ) -> None:
        self._client = connection.requests
        self._sources = Sources(connection.requests)
        self._links = ServiceLinks(connection.watches, api_server)
        self._provider = provider
        self._hosts = hosts
        self._cluster_dns = cluster_dns
        self._local_volumes = bool(provider.runtime and provider.runtime.local_volumes)
        self._waits_for_claims = bool(provider.runtime and provider.runtime.waits_for_claims)
        self.services = self._links.informer

    def expire(self, pods: Iterable[Needs]) -> None:
        """Have the objects that these pods refer to read anew."""
        self._sources.forget_unused()
        for needs in pods:
            if needs.services != self._links.version:
                needs.not_before, needs.refresh_at = anyio.current_time(), 0

    async def for_pod(self, manifest: Object, node: Object, needs: Needs, *, starting: bool) -> Pod:
        required = [] if self._provider.runtime else [c["name"] for c in containers_of(manifest)]
        not_before = needs.not_before
        inputs = await self._gather(manifest, node, needs, required, starting=starting)
        pod = self._build(inputs, needs, ())
        needs.services = None if inputs.contents.objects else self._links.version
        if needs.not_before == not_before:  # else it has expired again meanwhile
            needs.refresh_at = min((t.refresh_at for t in needs.tokens.values()), default=math.inf)
        return pod

    async def for_container(
        self, manifest: Object, node: Object, needs: Needs, name: str, addresses: Sequence[str]
    ) -> Pod:
        inputs = await self._gather(manifest, node, needs, [name], starting=True)
        return self._build(inputs, needs, addresses)

    async def _gather(
        self,
        manifest: Object,
        node: Object,
        needs: Needs,
        required: Collection[str],
        *,
        starting: bool,
    ) -> Inputs:
        declared = self._provider.declared
        specs = manifest["spec"].get("volumes", ())
        mounted = [volume for volume in specs if volumes.mountable(volume, declared.volume_kinds)]
        not_before = max(needs.not_before, anyio.current_time() - _FRESH if starting else 0)
        objects: dict[Reference, Data | None] = {}
        try:
            if self._local_volumes or self._waits_for_claims:
                used = volumes.in_use(manifest)  # a kubelet passes over the others too
                mounted = [volume for volume in mounted if volume["name"] in used]
            if self._local_volumes and starting:
                await _authorized(needs, self._read_claims, manifest, node, mounted, needs)
            elif self._waits_for_claims and starting:
                for volume in filter(claims.is_claim, mounted):
                    await _authorized(needs, claims.bound_claim, self._client, manifest, volume)
            if declared.needs_files:
                objects = await _authorized(
                    needs, self._read_volumes, manifest, mounted, needs, not_before
                )
        except ApiError as error:
            raise VolumeNotReady(str(error)) from error
        objects |= await _authorized(needs, self._read, manifest, needs, required, not_before)
        return Inputs(
            contents=Contents(objects, needs.last_seen),
            env_contents=Contents(objects, {} if starting else needs.last_seen).for_variables(),
            tokens={spec: token.text for spec, token in needs.tokens.items()},
            services=self._links.of(manifest),
            downward=Downward(manifest, node["status"].get("allocatable", {}), self._hosts),
            volumes=[needs.claims.get(volume["name"], volume) for volume in mounted],
            with_files=declared.needs_files,
            required=required,
            starting=starting,
            cluster_dns=self._cluster_dns,
        )

    async def _read_claims(
        self, pod: Object, node: Object, mounted: list[Object], needs: Needs
    ) -> None:
        """The provider is asked about what they are bound to, as about hostPath volumes."""
        bound = dict(needs.claims)
        for volume in filter(claims.is_claim, mounted):
            if volume["name"] not in bound:
                bound[volume["name"]] = await claims.bound_volume(self._client, pod, node, volume)
        if bound:
            actual = (bound.get(volume["name"], volume) for volume in pod["spec"]["volumes"])
            spec = pod["spec"] | {"volumes": list(map(claims.as_host_path, actual))}
            if why := self._provider.refusal(pod | {"spec": spec}):
                raise VolumeRefused(f"a claim is bound to a path of the host, and {why}")
        needs.claims |= bound

    async def _read_volumes(
        self, pod: Object, mounted: list[Object], needs: Needs, not_before: float
    ) -> dict[Reference, Data | None]:
        for token in {token for volume in mounted for token in volumes.token_specs(volume)}:
            old = needs.tokens.get(token)
            needs.tokens[token] = await fresh_token(self._client, pod, token, old)
        namespace = pod["metadata"]["namespace"]
        needed = (reference for volume in mounted for reference in volumes.references(volume))
        return {ref: await self._sources.read(namespace, ref, not_before) for ref in needed}

    async def _read(
        self, pod: Object, needs: Needs, required: Collection[str], not_before: float
    ) -> dict[Reference, Data | None]:
        """What variables and image pulls refer to."""
        needed = pull.references(pod) if self._provider.declared.needs_files else []
        others: list[Reference] = []
        for spec in containers_of(pod):
            (needed if spec["name"] in required else others).extend(env.references(spec))
        namespace = pod["metadata"]["namespace"]
        objects = {ref: await self._sources.read(namespace, ref, not_before) for ref in needed}
        for reference in set(others) - objects.keys():
            with suppress(ApiError):
                objects[reference] = await self._sources.read(
                    namespace, reference, needs.not_before
                )
        return objects

    def _build(self, inputs: Inputs, needs: Needs, addresses: Sequence[str]) -> Pod:
        pod = inputs.build(addresses)
        for reference, data in inputs.contents.objects.items():
            if data is not None:
                old = needs.last_seen.get(reference, {})
                needs.last_seen[reference] = data if old.keys() <= data.keys() else old | data
        return pod


async def _authorized(needs: Needs, read: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
    """Read again while a refusal may only mean that the API server has yet to cache the pod.

    Until it has, the Node authorizer answers 403, and NodeRestriction refuses a token with 404.
    """
    while True:
        try:
            return await read(*arguments)
        except ApiError as error:
            if error.code not in (403, 404) or anyio.current_time() > needs.born + _CACHE_LAG:
                raise
        await anyio.sleep(0.1)
