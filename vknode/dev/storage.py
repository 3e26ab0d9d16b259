"""A provisioner of volumes, and a default StorageClass for it.

It lets simulated pods with claims be scheduled. A volume is a directory in the cluster's own, which
is made only when a real pod mounts it. The controller manager does most of the work: it annotates
a claim when it is time to provision, binds the claim to the volume that we then create, and marks
that volume Released once the claim is gone.

Like a cloud's disk, a volume stays in one zone: that of the node that the scheduler has chosen for
it, or else one that its class allows, or else that of the first pod to use it. A volume that many
nodes may share is in none.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from anyio.to_thread import run_sync

from vknode.agent import Agent
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.supervise import supervise
from vknode.dev.objects import follow, remove
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object, annotations_of, name_of, uid_of
from vknode.system.trees import remove_tree

PLACEHOLDER_ROOT = Path("/mock")
"""The volumes that release 0.2.0 provisioned have a path in here, which must never be made."""

_PROVISIONER = "mock.vknode/volumes"
_DEFAULT_CLASS = "standard"

_IS_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_WANTED_PROVISIONER = "volume.kubernetes.io/storage-provisioner"
_SELECTED_NODE = "volume.kubernetes.io/selected-node"
_ZONE = "topology.kubernetes.io/zone"
_PLACING_INTERVAL = 0.5
_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"

_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_CLAIMS = "/api/v1/persistentvolumeclaims"
_VOLUMES = "/api/v1/persistentvolumes"


async def start(connection: Connection, tasks: TaskGroup, root: Path, agent: Agent) -> None:
    """Create the default StorageClass unless its name is taken, and start the provisioner."""
    client = connection.requests
    if not await client.find(f"{_CLASSES}/{_DEFAULT_CLASS}"):
        metadata = {"name": _DEFAULT_CLASS, "annotations": {_IS_DEFAULT_CLASS: "true"}}
        await client.create(_CLASSES, {"metadata": metadata, "provisioner": _PROVISIONER})
    tasks.start_soon(follow, connection, _CLAIMS, partial(_provision, root))
    unplaced = _Unplaced(client, agent)

    async def volume_changed(client: Client, volume: Object) -> None:
        unplaced.take_in(volume)
        await _reclaim(root, client, volume)

    tasks.start_soon(follow, connection, _VOLUMES, volume_changed)
    tasks.start_soon(supervise, "volume zones", unplaced.run)


async def withdraw(client: Client) -> None:
    """Delete the default StorageClass, if an earlier run has left it."""
    path = f"{_CLASSES}/{_DEFAULT_CLASS}"
    await remove(client, path, lambda found: found["provisioner"] == _PROVISIONER)


async def _provision(root: Path, client: Client, claim: Object) -> None:
    """Create a volume for a claim, if the claim is waiting for one from us."""
    spec = claim["spec"]
    metadata = claim["metadata"]
    if annotations_of(claim).get(_WANTED_PROVISIONER) != _PROVISIONER:
        return
    if spec.get("volumeName") or "deletionTimestamp" in metadata:
        return

    name = f"pvc-{uid_of(claim)}"
    class_name = spec.get("storageClassName", _DEFAULT_CLASS)
    storage_class = await client.get(f"{_CLASSES}/{class_name}")
    volume: Object = {
        "metadata": {"name": name, "annotations": {_PROVISIONED_BY: _PROVISIONER}},
        "spec": {
            "capacity": {"storage": spec["resources"]["requests"]["storage"]},
            "accessModes": spec["accessModes"],
            "volumeMode": spec["volumeMode"],
            "storageClassName": class_name,
            "persistentVolumeReclaimPolicy": storage_class["reclaimPolicy"],
            "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
            "hostPath": {"path": str(root / name)},
        },
    }
    zone = await _zone_for(client, claim, storage_class)
    if zone and _is_zonal(volume):
        volume["spec"] |= _in_zone(zone)
    await client.create(_VOLUMES, volume)


async def _zone_for(client: Client, claim: Object, storage_class: Object) -> str | None:
    node_name = annotations_of(claim).get(_SELECTED_NODE)
    if node_name:
        return _zone_of(await client.find_by_name("/api/v1/nodes", node_name))
    for term in storage_class.get("allowedTopologies", ()):
        for expression in term.get("matchLabelExpressions", ()):
            if expression["key"] == _ZONE:
                return str(expression["values"][0])
    return None


def _zone_of(node: Object | None) -> str | None:
    labels: dict[str, str] = node["metadata"].get("labels", {}) if node else {}
    return labels.get(_ZONE)


def _is_zonal(volume: Object) -> bool:
    return not any(mode.endswith("Many") for mode in volume["spec"]["accessModes"])


def _in_zone(zone: str) -> Object:
    term = {"matchExpressions": [{"key": _ZONE, "operator": "In", "values": [zone]}]}
    return {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}


class _Unplaced:
    """These volumes have no zone yet. Each gets that of the first pod which uses it."""

    def __init__(self, client: Client, agent: Agent) -> None:
        self._client = client
        self._agent = agent
        self._by_claim: dict[tuple[str, str], str] = {}  # the volumes' names
        self._arrivals = Notifier()

    def take_in(self, volume: Object) -> None:
        spec = volume["spec"]
        if annotations_of(volume).get(_PROVISIONED_BY) != _PROVISIONER or "claimRef" not in spec:
            return
        claim = (spec["claimRef"]["namespace"], spec["claimRef"]["name"])
        is_in_use = volume["status"].get("phase") != "Released"
        if is_in_use and _is_zonal(volume) and "nodeAffinity" not in spec:
            self._by_claim[claim] = name_of(volume)
            self._arrivals.notify()
        elif self._by_claim.get(claim) == name_of(volume):
            del self._by_claim[claim]

    async def run(self) -> None:
        arrivals = Changes(self._arrivals)
        placed_for = None
        while True:
            if not self._by_claim:
                await arrivals.wait()
            if placed_for != self._versions():  # a claim may stay unused for ever
                versions = self._versions()
                with suppress(ApiError):  # the next turn tries again
                    await self._place()
                    placed_for = versions
            await anyio.sleep(_PLACING_INTERVAL)

    def _versions(self) -> list[int]:
        """Return numbers that change whenever the volumes or the pods do."""
        work = self._agent.work
        informers = work.pods.informers if work else ()
        return [self._arrivals.version, *(informer.version for informer in informers)]

    async def _place(self) -> None:
        for claim, zone in self._zones_of_claims().items():
            volume = self._by_claim.get(claim)
            if volume:
                with suppress(NotFound):
                    await self._client.patch(f"{_VOLUMES}/{volume}", {"spec": _in_zone(zone)})

    def _zones_of_claims(self) -> dict[tuple[str, str], str]:
        work = self._agent.work
        if not work:
            return {}
        zones: dict[tuple[str, str], str] = {}
        for name, node in work.provider.nodes.items():
            zone = _zone_of(node)
            if zone:
                for run in work.pods.runs_on(name):
                    zones |= dict.fromkeys(_claims_of(dict(run.manifest or {})), zone)
        return zones


def _claims_of(manifest: Object) -> Iterator[tuple[str, str]]:
    for volume in manifest["spec"].get("volumes", ()):
        if "persistentVolumeClaim" in volume:
            yield manifest["metadata"]["namespace"], volume["persistentVolumeClaim"]["claimName"]


async def _reclaim(root: Path, client: Client, volume: Object) -> None:
    """Delete a volume of ours whose claim is gone, if its reclaim policy says so."""
    if (
        annotations_of(volume).get(_PROVISIONED_BY) == _PROVISIONER
        and volume["status"].get("phase") == "Released"
        and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        and "deletionTimestamp" not in volume["metadata"]
    ):
        await run_sync(remove_tree, root / name_of(volume))
        await client.delete(f"{_VOLUMES}/{name_of(volume)}", uid_of(volume))
