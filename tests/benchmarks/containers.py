"""Real containers: the docker provider beside a real kubelet on containerd. It needs root.

The floor is a bare client of dockerd, which creates and starts each sandbox and container.
Each contestant runs in a lab of its own, in which this module is the main program.
"""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.benchmarks.load import Load, running
from tests.kubelet.lab import images, layout, programs
from tests.kubelet.lab.cluster import Cluster
from tests.kubelet.lab.nodes import NODES
from tests.kubelet.lab.supervisor import exclusive, supervised
from tests.support.wire import session

_FIGURES = "figures.json"
_PODS = 50
_BURST = f"a container: {_PODS} pods to Ready, s"


async def containers(contestant):
    return await asyncio.to_thread(_in_a_lab, contestant)


def _in_a_lab(contestant):
    programs.prepare()
    images.catalogue()
    with tempfile.TemporaryDirectory() as directory, exclusive() as lock:
        logs = Path(directory)
        with supervised([sys.executable, "-m", __name__, contestant], logs, lock) as supervisor:
            supervisor.wait(600)
        assert not supervisor.returncode, (logs / "lab.log").read_text()[-3000:]
        return json.loads((logs / _FIGURES).read_text())


async def _measure(cluster, contestant):
    spec = running("sleep", "600", image=images.BUSYBOX)
    async with session(cluster.control_plane.kubeconfig) as client:
        load = Load(client, [layout.NODE])
        assert await load.burst(1, spec)  # which pulls the images
        if contestant == "floor":
            return {_BURST: await _bare_burst()}
        median, _ = await load.one_by_one(10, spec, pause=1.3)
        await load.delete_pods()
        return {
            "a container: one pod to Ready, median ms": median,
            _BURST: await load.burst(_PODS, spec),
        }


async def _bare_burst():
    async def start(**spec):
        async with engine.post("/containers/create", json=spec) as answer:
            made = (await answer.json())["Id"]
        async with engine.post(f"/containers/{made}/start"):
            return f"container:{made}"

    async def start_pod():
        sandbox = await start(Image=images.PAUSE, HostConfig={"IpcMode": "shareable"})
        shared = {"NetworkMode": sandbox, "IpcMode": sandbox}
        await start(Image=images.BUSYBOX, Entrypoint=["sleep", "600"], HostConfig=shared)

    socket = aiohttp.UnixConnector("/run/docker.sock")
    async with aiohttp.ClientSession(
        "http://docker", connector=socket, raise_for_status=True
    ) as engine:
        began = time.monotonic()
        await asyncio.gather(*(start_pod() for _ in range(_PODS)))
        return time.monotonic() - began


if __name__ == "__main__":
    contestant = sys.argv[1]
    NODES["kubelet" if contestant == "kubelet" else "docker"](cluster := Cluster())
    (layout.LOGS / _FIGURES).write_text(json.dumps(asyncio.run(_measure(cluster, contestant))))
