"""Creating the objects of `--load`, with their owners linked again.

This happens before the controllers start. Otherwise a ReplicaSet would make new pods before its own
had arrived, and the garbage collector would take each object whose owner had a new UID.

An object that is there already stays as it is. One that the API server refuses is reported, and
the others are still created. An owner that is not in the dump is dropped, so its dependants stay.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from itertools import groupby
from urllib.parse import quote

import anyio
import structlog

from vknode.dev.dump import is_built_in, missing_prerequisites, of_kind, portable
from vknode.errors import explain
from vknode.kube.client import Client
from vknode.kube.errors import NO_STATUS, ApiError, Conflict, NotFound
from vknode.kube.objects import Object, is_terminal, name_of, uid_of

log = structlog.get_logger()

_WORKERS = 16
_DEFINITION_WAIT = 10
_DEFINITION_POLL_INTERVAL = 0.05
# The kinds are created in this order. The last ones would refuse or alter what came after them.
_ANY_OTHER_KIND = "*"
_ORDER = (
    ("Namespace", "CustomResourceDefinition", "PriorityClass", "RuntimeClass"),
    (_ANY_OTHER_KIND,),
    ("Pod", "PersistentVolume"),
    ("LimitRange", "ResourceQuota", "ValidatingAdmissionPolicyBinding", "APIService"),
    ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration"),
)


async def load(client: Client, objects: list[Object], own_nodes: Collection[str]) -> None:
    """Create the objects. `own_nodes` are those that the agent is about to create."""
    nodes = await client.get("/api/v1/nodes")
    node_names = {*own_nodes, *map(name_of, [*nodes["items"], *of_kind(objects, "Node")])}
    await _Loading(client, objects, node_names).run()


class _Loading:
    """This is one pass through a dump."""

    def __init__(self, client: Client, objects: list[Object], node_names: set[str]) -> None:
        self._client = client
        self._objects = objects
        self._node_names = node_names
        self._in_dump = {obj["metadata"].get("uid") for obj in objects}
        self._resources: dict[tuple[str, str], Object] = {}  # by apiVersion and kind
        self._new_uids: dict[str, str] = {}  # by the old ones
        self._created_early: list[Object] = []  # these came before one of their owners
        self._created_count = 0
        self._orphan_count = 0
        self._refusals = Counter[str]()  # by kind
        self._first_refusals: dict[str, str] = {}

    async def run(self) -> None:
        everything = [*missing_prerequisites(self._objects), *self._objects]
        for _, group in groupby(sorted(everything, key=_position), _position):
            step = list(group)
            for api_version, kind in {(obj["apiVersion"], obj["kind"]) for obj in step}:
                await self._look_up(api_version, kind)
            await self._for_each(step, self._create)
        await self._for_each(self._created_early, self._link_again)

        log.info("load.done", created=self._created_count)
        if self._orphan_count:
            hint = "their owners are not in the file, so they are kept with none"
            log.warning("load.no_owner", objects=self._orphan_count, hint=hint)
        for kind, count in self._refusals.items():
            log.warning("load.refused", kind=kind, objects=count, first=self._first_refusals[kind])

    async def _for_each(
        self, objects: Iterable[Object], write: Callable[[Object], Awaitable[None]]
    ) -> None:
        remaining = iter(objects)

        async def work() -> None:
            for obj in remaining:
                try:
                    await write(obj)
                except ApiError as error:
                    if error.code == NO_STATUS:  # it is not the object's fault
                        raise
                    self._refusals[obj["kind"]] += 1
                    self._first_refusals.setdefault(
                        obj["kind"], f"{name_of(obj)}: {explain(error)}"
                    )

        async with anyio.create_task_group() as workers:
            for _ in range(_WORKERS):
                workers.start_soon(work)

    async def _look_up(self, api_version: str, kind: str) -> None:
        """Find the resource of a kind. One that the dump itself defines takes a moment to show."""
        definitions = of_kind(self._objects, "CustomResourceDefinition")
        all_names = [(obj.get("spec") or {}).get("names") or {} for obj in definitions]
        is_defined = any(names.get("kind") == kind for names in all_names)
        with anyio.move_on_after(_DEFINITION_WAIT):
            while True:
                api = await self._client.find(_api_path(api_version)) or {"resources": []}
                for resource in api["resources"]:
                    if resource["kind"] == kind and "/" not in resource["name"]:
                        self._resources[api_version, kind] = resource
                        return
                if not is_defined:
                    return
                await anyio.sleep(_DEFINITION_POLL_INTERVAL)

    async def _create(self, obj: Object) -> None:
        body = portable(obj)
        owners = obj["metadata"].get("ownerReferences") or ()
        body["metadata"]["ownerReferences"] = self._linked(owners)
        if is_built_in(obj):
            self._fit_references(body)
        try:
            created = await self._client.create(self._collection(obj), body)
        except Conflict:
            self._note_uid(obj, await self._client.get(self._path(obj)))
            return

        self._note_uid(obj, created)
        self._created_count += 1
        owners_in_dump = [owner for owner in owners if owner.get("uid") in self._in_dump]
        if len(owners_in_dump) > len(body["metadata"]["ownerReferences"]):
            self._created_early.append(obj)
        if owners and not owners_in_dump:
            self._orphan_count += 1
        if _keeps_its_status(obj):
            await self._restore_status(obj, created)

    def _fit_references(self, body: Object) -> None:
        spec = body.get("spec") or {}
        if body["kind"] == "Pod" and spec.get("nodeName") not in self._node_names:
            spec.pop("nodeName", None)  # so that it is scheduled, and not collected
        if body["kind"] == "PersistentVolume" and spec.get("claimRef"):
            claim = spec["claimRef"]
            spec["claimRef"] = claim | {"uid": self._new_uids.get(claim.get("uid"), "")}

    async def _restore_status(self, obj: Object, created: Object) -> None:
        with_status = created | {"status": obj["status"]}
        try:
            await self._client.replace(f"{self._path(obj)}/status", with_status)
        except NotFound:  # the kind has no such subresource
            await self._client.replace(self._path(obj), with_status)

    async def _link_again(self, obj: Object) -> None:
        current = await self._client.get(self._path(obj))
        current["metadata"]["ownerReferences"] = self._linked(obj["metadata"]["ownerReferences"])
        await self._client.replace(self._path(obj), current)

    def _linked(self, owners: Iterable[Object]) -> list[Object]:
        """Return the references to those owners that exist by now, with their new UIDs."""
        existing = [owner for owner in owners if owner.get("uid") in self._new_uids]
        return [owner | {"uid": self._new_uids[owner["uid"]]} for owner in existing]

    def _note_uid(self, old: Object, new: Object) -> None:
        if "uid" in old["metadata"]:
            self._new_uids[uid_of(old)] = uid_of(new)

    def _collection(self, obj: Object) -> str:
        resource = self._resources.get((obj["apiVersion"], obj["kind"]))
        if not resource:
            raise NotFound(404, f"the cluster has no such kind in {obj['apiVersion']}")
        path = _api_path(obj["apiVersion"])
        if resource["namespaced"]:
            namespace = str(obj["metadata"].get("namespace") or "default")
            path += f"/namespaces/{quote(namespace, safe='')}"
        return f"{path}/{resource['name']}"

    def _path(self, obj: Object) -> str:
        return f"{self._collection(obj)}/{quote(name_of(obj), safe='')}"


def _api_path(api_version: str) -> str:
    root = "/apis" if "/" in api_version else "/api"
    return f"{root}/{quote(api_version)}"


def _position(obj: Object) -> int:
    for position, kinds in enumerate(_ORDER):
        if obj["kind"] in kinds:
            return position
    return _ORDER.index((_ANY_OTHER_KIND,))


def _keeps_its_status(obj: Object) -> bool:
    """Say whether an object's status holds facts that no controller here would work out again."""
    if not obj.get("status"):
        return False
    if not is_built_in(obj):
        return True
    return obj["kind"] == "Job" or (obj["kind"] == "Pod" and is_terminal(obj))
