"""A provisioner of volumes that hold nothing, and a default StorageClass for it."""

from anyio.abc import TaskGroup

from vknode.dev.objects import follow, remove
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.objects import Object, annotations_of, name_of, uid_of

_PROVISIONER = "mock.vknode/volumes"
_PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_VOLUMES = "/api/v1/persistentvolumes"
_DEFAULT_CLASS = "standard"


async def start(connection: Connection, tasks: TaskGroup) -> None:
    annotations = {"storageclass.kubernetes.io/is-default-class": "true"}
    metadata = {"name": _DEFAULT_CLASS, "annotations": annotations}
    if not await connection.requests.find(f"{_CLASSES}/{_DEFAULT_CLASS}"):
        await connection.requests.create(
            _CLASSES, {"metadata": metadata, "provisioner": _PROVISIONER}
        )
    tasks.start_soon(follow, connection, "/api/v1/persistentvolumeclaims", _provision)
    tasks.start_soon(follow, connection, _VOLUMES, _reclaim)


async def withdraw(client: Client) -> None:
    path = f"{_CLASSES}/{_DEFAULT_CLASS}"
    await remove(client, path, lambda found: found["provisioner"] == _PROVISIONER)


async def _provision(client: Client, claim: Object) -> None:
    """The controller manager marks a claim when it is time, and binds it to the volume."""
    spec, metadata = claim["spec"], claim["metadata"]
    asked = annotations_of(claim).get("volume.kubernetes.io/storage-provisioner") == _PROVISIONER
    if not asked or spec.get("volumeName") or "deletionTimestamp" in metadata:
        return
    name, class_name = f"pvc-{uid_of(claim)}", spec.get("storageClassName", _DEFAULT_CLASS)
    storage_class = await client.get(f"{_CLASSES}/{class_name}")
    volume = {
        "capacity": {"storage": spec["resources"]["requests"]["storage"]},
        "accessModes": spec["accessModes"],
        "volumeMode": spec["volumeMode"],
        "storageClassName": class_name,
        "persistentVolumeReclaimPolicy": storage_class["reclaimPolicy"],
        "claimRef": {key: metadata[key] for key in ("namespace", "name", "uid")},
        "hostPath": {"path": f"/mock/{name}"},
    }
    annotations = {_PROVISIONED_BY: _PROVISIONER}
    await client.create(
        _VOLUMES, {"metadata": {"name": name, "annotations": annotations}, "spec": volume}
    )


async def _reclaim(client: Client, volume: Object) -> None:
    if (
        annotations_of(volume).get(_PROVISIONED_BY) == _PROVISIONER
        and volume["status"].get("phase") == "Released"
        and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
        and "deletionTimestamp" not in volume["metadata"]
    ):
        await client.delete(f"{_VOLUMES}/{name_of(volume)}", uid_of(volume))
