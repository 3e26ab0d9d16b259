"""The floor: only the requests that no agent can avoid. Its arguments: KUBECONFIG NODES.

A node is one POST, and its lease one POST and then a PUT every ten seconds, evenly spread. A pod
is one event of a watch and one PATCH.
"""

import asyncio
import math
import sys
from datetime import UTC, datetime
from pathlib import Path

from tests.support.api import LEASES
from tests.support.wire import WIDTH, for_all, send, session, watch

INTERVAL = 10


def now(digits=""):
    return datetime.now(UTC).strftime(f"%Y-%m-%dT%H:%M:%S{digits}Z")


def bare_node(name):
    capacity = {"cpu": "64", "memory": "256Gi", "pods": "1000"}
    return {"metadata": {"name": name}, "status": {"capacity": capacity}}


def running(pod):
    kinds = ("Initialized", "ContainersReady", "Ready")
    state = {"ready": True, "restartCount": 0, "state": {"running": {"startedAt": now()}}}
    return {
        "phase": "Running",
        "podIP": "198.18.0.1",
        "startTime": now(),
        "conditions": [{"type": kind, "status": "True"} for kind in kinds],
        "containerStatuses": [
            {"name": container["name"], "image": container["image"], **state}
            for container in pod["spec"]["containers"]
        ],
    }


async def main(kubeconfig, count):
    loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(WIDTH)

    async def register(number):
        node = bare_node(name := f"bench-{number}")
        node["status"]["conditions"] = [{"type": "Ready", "status": "True"}]
        uid = (await send(client, "POST", "/api/v1/nodes", node))["metadata"]["uid"]
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
        spec = {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now(".%f")}
        lease = {"metadata": {"name": name, "ownerReferences": [owner]}, "spec": spec}
        tasks.create_task(renew(await send(client, "POST", LEASES, lease), number / count))

    async def renew(lease, phase):
        while True:
            turn = math.ceil(loop.time() / INTERVAL + 0.5 - phase) + phase
            await asyncio.sleep(turn * INTERVAL - loop.time())
            if "managedFields" in lease["metadata"]:
                lease["metadata"]["managedFields"] = [{}]
            lease["spec"]["renewTime"] = now(".%f")
            async with slots:
                lease = await send(client, "PUT", f"{LEASES}/{lease['metadata']['name']}", lease)

    async def start(pod):
        path = "/api/v1/namespaces/{namespace}/pods/{name}/status".format(**pod["metadata"])
        async with slots:
            await send(client, "PATCH", path, {"status": running(pod)})

    async with session(kubeconfig) as client, asyncio.TaskGroup() as tasks:
        version = (await send(client, "GET", "/api/v1/pods"))["metadata"]["resourceVersion"]
        tasks.create_task(for_all(range(count), register))
        async for kind, pod in watch(client, "/api/v1/pods", version):
            if kind == "ADDED":
                tasks.create_task(start(pod))


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2])))
