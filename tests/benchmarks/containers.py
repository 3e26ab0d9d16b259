"""Real containers: the docker provider beside a real kubelet on containerd. It needs root.

Each contestant runs in a lab of its own, in which this module is the main program.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.load import Load, running
from tests.benchmarks.wire import session
from tests.kubelet.lab import images, layout, programs
from tests.kubelet.lab.cluster import Cluster
from tests.kubelet.lab.nodes import NODES
from tests.kubelet.lab.supervisor import exclusive, supervised

_FIGURES = "figures.json"


async def containers(contestant):
    return await asyncio.to_thread(_in_a_lab, "docker" if contestant == "vknode" else contestant)


def _in_a_lab(node):
    programs.prepare()
    images.catalogue()
    with tempfile.TemporaryDirectory() as directory, exclusive() as lock:
        logs = Path(directory)
        with supervised([sys.executable, "-m", __name__, node], logs, lock) as supervisor:
            supervisor.wait(600)
        assert not supervisor.returncode, (logs / "lab.log").read_text()[-3000:]
        return json.loads((logs / _FIGURES).read_text())


async def _measure(cluster):
    spec = running("sleep", "600", image=images.BUSYBOX)
    async with session(cluster.control_plane.kubeconfig) as client:
        load = Load(client, [layout.NODE])
        assert await load.burst(1, spec)  # which pulls the images
        median, _ = await load.one_by_one(10, spec, pause=1.3)
        await load.delete_pods()
        return {
            "a container: one pod to Ready, median ms": median,
            "a container: 50 pods to Ready, s": await load.burst(50, spec),
        }


if __name__ == "__main__":
    NODES[sys.argv[1]](cluster := Cluster())
    (layout.LOGS / _FIGURES).write_text(json.dumps(asyncio.run(_measure(cluster))))
