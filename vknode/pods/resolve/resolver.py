"""Gathering what a pod refers to, and knowing when to look at it again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import anyio

from vknode.contract.pod import Pod
from vknode.contract.provider import Provider
from vknode.kube.connection import Connection
from vknode.kube.objects import Object
from vknode.pods.resolve import env, pull, volumes
from vknode.pods.resolve.downward import Downward
from vknode.pods.resolve.inputs import Inputs
from vknode.pods.resolve.services import ServiceLinks
from vknode.pods.resolve.sources import Contents, Data, Reference, Sources
from vknode.pods.resolve.tokens import Token, TokenSpec, fresh_token


@dataclass(slots=True)
class Needs:
    """What one pod has been given so far, and when that must be looked at again."""

    born: float = field(default_factory=anyio.current_time)
    not_before: float = field(default_factory=anyio.current_time)
    due: float = 0
    services: int | None = None
    """The version of the Services that it was given, if it needs nothing else that can change."""
    last_seen: dict[Reference, Data] = field(default_factory=dict)
    tokens: dict[TokenSpec, Token] = field(default_factory=dict)

    def refresh(self) -> None:
        """Have the next resolve read its objects anew."""
        self.not_before, self.due = anyio.current_time(), 0


class Resolver:
    def __init__(self, connection: Connection, provider: Provider, hosts: Sequence[str]) -> None:
        self._client = connection.requests
        self._sources = Sources(connection.requests)
        self._links = ServiceLinks(connection.watches)
        self._provider = provider
        self._hosts = hosts
        self.services = self._links.informer
        self.forget_unused = self._sources.forget_unused

    def expire(self, needs: Needs) -> None:
        if needs.services != self._links.version:
            needs.refresh()

    async def resolve(self, manifest: Object, node: Object, needs: Needs) -> Pod:
        """Raises Unresolvable or ApiError."""
        spec, provider, asked = manifest["spec"], self._provider, needs.not_before
        kinds = provider.volume_kinds
        mounted = [each for each in spec.get("volumes", ()) if volumes.mountable(each, kinds)]
        containers = spec.get("initContainers", []) + spec["containers"]
        wanted = [reference for each in containers for reference in env.references(each)]
        if provider.needs_files:
            wanted += [reference for each in mounted for reference in volumes.references(each)]
            wanted += pull.references(manifest)
            for token in {token for each in mounted for token in volumes.token_specs(each)}:
                held = needs.tokens.get(token)
                needs.tokens[token] = await fresh_token(self._client, manifest, token, held)
        namespace = manifest["metadata"]["namespace"]
        objects = {each: await self._sources.read(namespace, each, asked) for each in wanted}

        inputs = Inputs(
            contents=Contents(objects, needs.last_seen),
            tokens={spec: token.text for spec, token in needs.tokens.items()},
            services=self._links.of(manifest),
            downward=Downward(manifest, node["status"].get("allocatable", {}), self._hosts),
            volumes=mounted,
            with_files=provider.needs_files,
        )
        pod = inputs.build()
        needs.services = None if wanted else self._links.version
        for each, data in objects.items():
            if data is not None:
                old = needs.last_seen.get(each, {})
                needs.last_seen[each] = data if old.keys() <= data.keys() else old | data
        if needs.not_before == asked:
            needs.due = min((token.refresh_at for token in needs.tokens.values()), default=math.inf)
        return pod
