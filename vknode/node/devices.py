"""This module publishes the simulated devices of one node as ResourceSlices, for DRA.

Each driver has one slice, in a pool that is named after the node. The Node owns its slices, so
Kubernetes deletes them with it. A device is named after its driver: those of `gpu.example.com` are
`gpu-0`, `gpu-1` and so on.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress

from vknode.concurrency.broadcast import Broadcast, Changes
from vknode.contract.node import NodeDescription
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object, annotations_of, name_of, uid_of
from vknode.node.polling import Undescribed
from vknode.settings.devices import DeviceSet
from vknode.telemetry.failures import FailureLog

DEVICES_ANNOTATION = "vknode/devices"
"""A Node has this while it has devices, so that a later agent without any removes their slices."""

_SLICES = "/apis/resource.k8s.io/v1/resourceslices"
_DIGEST = "vknode/content"
_RETRY_DELAY = 2


def devices_by_driver(sets: Sequence[DeviceSet]) -> dict[str, list[Object]]:
    """Return a node's devices as its slices list them."""
    by_driver: defaultdict[str, list[Object]] = defaultdict(list)
    for device_set in sets:
        devices = by_driver[device_set.driver]
        stem, _, _ = device_set.driver.partition(".")
        capacity = {name: {"value": amount} for name, amount in device_set.capacity.items()}
        for _ in range(device_set.count):
            name = f"{stem}-{len(devices)}"
            devices.append(
                {"name": name, "attributes": device_set.attributes, "capacity": capacity}
            )
    return by_driver


class DevicePublisher:
    """This is the task that keeps the slices of one Node as they should be."""

    def __init__(
        self,
        client: Client,
        name: str,
        sets: Sequence[DeviceSet],
        node_uid: Broadcast[str | None],
        description: Broadcast[NodeDescription | Undescribed],
        interval: float,
    ) -> None:
        self._client = client
        self._name = name
        self._devices = devices_by_driver(sets)
        self._node_uid = node_uid
        self._description = description
        self._interval = interval
        self._is_published = False
        self._failures = FailureLog("devices.write", node=name)

    def problem(self) -> str:
        """Return why the node's devices are not published, or an empty string if they are."""
        if self._is_published:
            return ""
        return self._failures.cause or "its devices are not published yet"

    async def run(self) -> None:
        """Write on each change of the Node's UID or its lost devices, and at each interval."""
        changes = Changes(self._node_uid, self._description)
        while True:
            try:
                await self._sync()
            except ApiError as error:
                too_old = " (DRA needs Kubernetes 1.34)" if isinstance(error, NotFound) else ""
                self._failures.failed(f"cannot publish its devices: {error}{too_old}")
                await changes.wait(_RETRY_DELAY)
            else:
                await changes.wait(self._interval)

    async def _sync(self) -> None:
        uid = self._node_uid.value
        description = self._description.value
        if not uid or isinstance(description, Undescribed):
            return
        if not description._is_unreachable:
            await self._write(uid, description._lost_devices)
        self._failures.succeeded()
        self._is_published = True

    async def _write(self, node_uid: str, lost: Collection[str]) -> None:
        listed = await self._client.get(_SLICES, {"fieldSelector": f"spec.nodeName={self._name}"})
        ours = {name_of(item): item for item in listed["items"] if _DIGEST in annotations_of(item)}
        for driver, devices in self._devices.items():
            healthy = [device for device in devices if device["name"] not in lost]
            wanted = self._slice(node_uid, driver, healthy)
            current = ours.pop(name_of(wanted), None)
            if not current:
                await self._client.create(_SLICES, wanted)
            elif annotations_of(current)[_DIGEST] != annotations_of(wanted)[_DIGEST]:
                wanted["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"]
                wanted["spec"]["pool"]["generation"] = current["spec"]["pool"]["generation"] + 1
                await self._client.replace(f"{_SLICES}/{name_of(wanted)}", wanted)
        for name, unwanted in ours.items():
            with suppress(NotFound):
                await self._client.delete(f"{_SLICES}/{name}", uid_of(unwanted))

    def _slice(self, node_uid: str, driver: str, devices: list[Object]) -> Object:
        """Return a slice. The server respells quantities, so a digest tells whether it differs."""
        digest = hashlib.sha256(repr(devices).encode()).hexdigest()[:16]
        # With the UID in its name, no slice of a deleted Node is in the way of the next one's.
        suffix = hashlib.sha256(f"{node_uid}/{driver}".encode()).hexdigest()[:10]
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": node_uid}
        return {
            "metadata": {
                "name": f"{self._name}-{driver}-{suffix}",
                "annotations": {_DIGEST: f"1:{digest}"},
                "ownerReferences": [owner | {"controller": True}],
            },
            "spec": {
                "driver": driver,
                "nodeName": self._name,
                "pool": {"name": self._name, "generation": 1, "resourceSliceCount": 1},
                "devices": devices,
            },
        }
