"""This module follows a pod's claims to the PersistentVolumes that they are bound to.

Only a directory of the node can be mounted, which is a hostPath or a local PersistentVolume.
`resolver.py` puts that in the place of the claim, so a provider never sees the claim itself.
"""

from vknode.kube.client import Client
from vknode.kube.objects import Object, name_of, uid_of
from vknode.pods.fit import matches_node_selector
from vknode.pods.resolve.sources import VolumeNotReady


def is_claim(volume: Object) -> bool:
    """Say whether a volume names a claim, or has one generated for it."""
    return "persistentVolumeClaim" in volume or "ephemeral" in volume


async def bound_volume(client: Client, manifest: Object, node: Object, volume: Object) -> Object:
    """Return the hostPath or local volume that stands in for a claim, under the same name.

    Raises VolumeNotReady or ApiError.
    """
    claim = await bound_claim(client, manifest, volume)
    name = claim["spec"]["volumeName"]
    persistent_volume = await client.find_by_name("/api/v1/persistentvolumes", name)
    if not persistent_volume or not _is_bound_to(persistent_volume, claim):
        raise VolumeNotReady(f'persistentVolume "{name}" is not bound to "{name_of(claim)}"')
    spec = persistent_volume["spec"]
    problem = _reason_not_to_mount(spec, node)
    if problem:
        raise VolumeNotReady(f'persistentVolume "{name}" {problem}')
    kind = "hostPath" if "hostPath" in spec else "local"
    read_only = volume.get("persistentVolumeClaim", {}).get("readOnly", False)
    return {"name": volume["name"], kind: spec[kind] | {"readOnly": read_only}}


def as_host_path(volume: Object) -> Object:
    """Return a local volume as the hostPath that it amounts to, and any other as it is."""
    if "local" not in volume:
        return volume
    return {"name": volume["name"], "hostPath": {"path": volume["local"]["path"]}}


async def bound_claim(client: Client, manifest: Object, volume: Object) -> Object:
    """Return the claim of a volume. Raises VolumeNotReady unless it is bound, or ApiError."""
    is_generated = "ephemeral" in volume
    if is_generated:
        name = f"{name_of(manifest)}-{volume['name']}"
    else:
        name = volume["persistentVolumeClaim"]["claimName"]
    namespace = manifest["metadata"]["namespace"]
    claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"
    claim = await client.find_by_name(claims, name)
    if not claim:
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" not found')
    if is_generated and not _is_owned_by(claim, manifest):
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" was not created for this pod')
    if claim["status"].get("phase") != "Bound" or not claim["spec"].get("volumeName"):
        raise VolumeNotReady(f'persistentVolumeClaim "{name}" is not bound')
    return claim


def _is_owned_by(claim: Object, manifest: Object) -> bool:
    owners = claim["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == uid_of(manifest) for owner in owners)


def _is_bound_to(persistent_volume: Object, claim: Object) -> bool:
    """Say whether a volume names the claim in turn. Anybody can write a claim that names it."""
    claim_ref = persistent_volume["spec"].get("claimRef", {})
    return bool(claim_ref.get("uid") == uid_of(claim))


def _reason_not_to_mount(spec: Object, node: Object) -> str | None:
    """Return what is wrong with a PersistentVolume, as the rest of a sentence, or None."""
    if "hostPath" not in spec and "local" not in spec:
        return "is neither hostPath nor local, and no other kind is supported"
    if spec.get("volumeMode") == "Block":
        return "has volumeMode Block, which is not supported"
    if spec.get("mountOptions"):
        return "has mountOptions, which are not supported"
    required = spec.get("nodeAffinity", {}).get("required")
    if not matches_node_selector(node, required):
        return "has a nodeAffinity that this node does not match"
    return None
