"""Claims that are bound to a directory of the node: hostPath and local PersistentVolumes."""

from urllib.parse import quote

from vknode.kube.client import Client
from vknode.kube.objects import Object, name_of, uid_of
from vknode.pods.fit import misfits
from vknode.pods.resolve.sources import VolumeNotReady


def is_claim(volume: Object) -> bool:
    return "persistentVolumeClaim" in volume or "ephemeral" in volume


async def bound_volume(client: Client, pod: Object, node: Object, volume: Object) -> Object:
    """What stands in for a pod's claim: a volume of the same name, hostPath or local."""
    claim = await bound_claim(client, pod, volume)
    name = claim["spec"]["volumeName"]
    bound = await client.find(f"/api/v1/persistentvolumes/{quote(name, safe='')}")
    if not bound or bound["spec"].get("claimRef", {}).get("uid") != uid_of(claim):
        raise VolumeNotReady(f'persistentVolume "{name}" is not bound to "{name_of(claim)}"')
    if problem := _problem(spec := bound["spec"], node):
        raise VolumeNotReady(f'persistentVolume "{name}" {problem}')
    kind = "hostPath" if "hostPath" in spec else "local"
    read_only = volume.get("persistentVolumeClaim", {}).get("readOnly", False)
    return {"name": volume["name"], kind: spec[kind] | {"readOnly": read_only}}


def as_host_path(volume: Object) -> Object:
    """A local volume as the hostPath that it amounts to. Any other stays as it is."""
    if "local" not in volume:
        return volume
    return {"name": volume["name"], "hostPath": {"path": volume["local"]["path"]}}


async def bound_claim(client: Client, pod: Object, volume: Object) -> Object:
    generated = "ephemeral" in volume
    name = volume.get("persistentVolumeClaim", {}).get("claimName")
    name = f"{name_of(pod)}-{volume['name']}" if generated else name
    claims = f"/api/v1/namespaces/{pod['metadata']['namespace']}/persistentvolumeclaims"
    claim = await client.find(f"{claims}/{quote(name, safe='')}") if name.strip(".") else None
    if not claim:
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" not found')
    owners = (owner["uid"] for owner in claim["metadata"].get("ownerReferences", ()))
    if generated and uid_of(pod) not in owners:
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" was not created for this pod')
    if claim["status"].get("phase") != "Bound" or not claim["spec"].get("volumeName"):
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" is not bound')
    return claim


def _problem(spec: Object, node: Object) -> str | None:
    if not spec.keys() & {"hostPath", "local"}:
        return "is neither hostPath nor local, and no other kind is supported"
    if spec.get("volumeMode") == "Block":
        return "has volumeMode Block, which is not supported"
    if spec.get("mountOptions"):
        return "has mountOptions, which are not supported"
    if not _admits(spec.get("nodeAffinity", {}).get("required"), node):
        return "has a nodeAffinity that this node does not match"
    return None


def _admits(selector: Object | None, node: Object) -> bool:
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}
    pod = {"metadata": {}, "spec": {"containers": [], "affinity": affinity}}
    return "NodeAffinity" not in dict(misfits(pod, node, ()))
