"""This module checks what a simulated pod needs of a node's drivers: CSI volumes and devices.

The mock has no drivers. So a CSI driver counts as installed if it has a CSIDriver, and a device as
prepared if the scheduler has allocated its claim to the pod.
"""

from vknode.kube.client import Client
from vknode.kube.objects import Object, uid_of
from vknode.pods.resolve.sources import Unresolvable, VolumeNotReady


class DevicesNotReady(Unresolvable):
    """A ResourceClaim of the pod gives it no devices, for now."""

    reason = "FailedPrepareDynamicResources"


async def check_drivers(client: Client, manifest: Object, mounted: list[Object]) -> None:
    """Raise Unresolvable or ApiError unless a kubelet would have all that these need."""
    for volume in mounted:
        if "csi" in volume:
            await _check_csi(client, volume["name"], volume["csi"]["driver"])
    for claim in manifest["spec"].get("resourceClaims", ()):
        await _check_claim(client, manifest, claim)


async def _check_csi(client: Client, volume: str, name: str) -> None:
    driver = await client.find_by_name("/apis/storage.k8s.io/v1/csidrivers", name)
    if not driver:
        raise VolumeNotReady(f'volume "{volume}": there is no CSIDriver {name}')
    if "Ephemeral" not in driver["spec"].get("volumeLifecycleModes", ()):
        raise VolumeNotReady(f'volume "{volume}": the CSIDriver {name} has no inline volumes')


async def _check_claim(client: Client, manifest: Object, entry: Object) -> None:
    name = entry.get("resourceClaimName")
    if not name:
        statuses = manifest["status"].get("resourceClaimStatuses", ())
        generated = {status["name"]: status.get("resourceClaimName") for status in statuses}
        if entry["name"] not in generated:
            raise DevicesNotReady(f"no ResourceClaim has been made for {entry['name']} yet")
        name = generated[entry["name"]]
        if not name:  # Kubernetes has found that it needs none
            return
    namespace = manifest["metadata"]["namespace"]
    claims = f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims"
    claim = await client.find_by_name(claims, name)
    if not claim:
        raise DevicesNotReady(f'resourceClaim "{name}" not found')
    users = claim.get("status", {}).get("reservedFor", ())
    if all(user["uid"] != uid_of(manifest) for user in users):
        raise DevicesNotReady(f'resourceClaim "{name}" is not reserved for the pod')
