"""One contestant on a control plane of its own, and the ways to measure it from outside."""

import asyncio
import json
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from tests.benchmarks.load import Load
from tests.benchmarks.wire import session
from tests.deploy.cluster import DEPLOY
from tests.support.agents import ROOT, VKNODE, metric
from tests.support.api import audit_log, edited, seconds
from vknode.local.ports import reserve_port
from vknode.testing import ControlPlane

_WRITES = ("create", "update", "patch", "delete")


class _ControlPlane(ControlPlane):
    """The same for every contestant. KWOK's watches fail on etcd 3.4 without this feature gate."""

    def _run(self, program, **flags):
        gates = {"feature_gates": "WatchList=false"} if program == "kube-apiserver" else {}
        super()._run(program, **flags, **gates)


def kind_of(contestant):
    return Path(shlex.split(contestant)[0]).name


def has_fleets(contestant):
    return not kind_of(contestant).startswith("virtual-kubelet")


@asynccontextmanager
async def arena(contestant, nodes, *, as_account=False, flags=()):
    """Entered when every node is Ready and has its lease."""
    with _ControlPlane() as plane:
        kubeconfig = plane.kubeconfig_for("contestant", groups=["system:masters"])
        if as_account:
            plane.kubectl("apply", f"--kustomize={DEPLOY / 'base'}")
            token = plane.kubectl("--namespace=vknode", "create", "token", "vknode").strip()
            edited(kubeconfig, kubeconfig, user={"token": token})
        await asyncio.sleep(2)  # for the controllers to finish starting
        async with session(plane.kubeconfig) as client:
            load = Load(client, [f"bench-{number}" for number in range(nodes)])
            ring = Arena(plane, load, contestant, nodes, kubeconfig, flags)
            try:
                await ring.join()
                yield ring
            except TimeoutError as error:
                raise TimeoutError(f"{contestant}:\n{ring.log.read_text()[-2000:]}") from error
            finally:
                ring.stop()


class Arena:
    def __init__(self, plane, load, contestant, nodes, kubeconfig, flags):
        self.load, self.log = load, kubeconfig.with_name("log")
        self._plane, self._contestant, self._metrics_port = plane, contestant, reserve_port()
        self._env = os.environ | {"KUBECONFIG": str(kubeconfig), "HOME": str(self.log.parent)}
        self._command = [*self._command_for(nodes, kubeconfig), *flags]
        self._process = self.time_to_join = None

    async def join(self):
        """KWOK creates no Nodes, so it starts first, and is timed from the first one created."""
        begin = self.start
        if kind_of(self._contestant).startswith("kwok"):
            await self.start()
            await asyncio.sleep(2)
            begin = self.load.create_nodes
        self.time_to_join = await self.load.time_to_join(begin)

    async def start(self):
        self._process = _spawn(self._command, self.log, self._env)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait(10)

    def writes(self, since=0):
        """The time, resource and object's name of each write of the contestant that succeeded."""
        current = audit_log(self._plane)
        for path in (*current.parent.glob("audit-*.log"), current):
            with path.open() as lines:
                for entry in (json.loads(line) for line in lines if line.endswith("\n")):
                    done = entry["verb"] in _WRITES and entry["responseStatus"]["code"] < 300
                    moment, about = seconds(entry["stageTimestamp"]), entry.get("objectRef", {})
                    if done and moment > since and entry["user"].get("username") != "admin":
                        parts = filter(None, map(about.get, ("resource", "subresource")))
                        yield moment, "/".join(parts), about.get("name")

    def longest_gap(self, since):
        """Between two renewals of one lease, or since its last."""
        now, renewals = time.time(), defaultdict(list)
        for moment, resource, name in self.writes():
            if resource == "leases":
                renewals[name].append(moment)
        return max(
            b - a for times in renewals.values() for a, b in pairwise([*times, now]) if b > since
        )

    def cpu(self):
        return sum(self._process.cpu_times()[:2])

    async def cpu_at_rest(self, duration=30):
        """As a share of one core, once every node has fallen into step."""
        await asyncio.sleep(15)
        before = self.cpu()
        await asyncio.sleep(duration)
        return (self.cpu() - before) / duration

    def mebibytes(self):
        return self._process.memory_info().rss / 2**20

    def metric(self, name):
        return metric(self._metrics_port, name)

    def _command_for(self, nodes, kubeconfig):
        if self._contestant == "floor":
            return [sys.executable, "-m", "tests.benchmarks.floor", kubeconfig, str(nodes)]
        if self._contestant == "vknode":
            flags = ["--node-name=bench", f"--nodes={nodes}", "--disable-taint"]
            flags += [f"--kubelet-port={reserve_port()}"]
            flags += [f"--metrics-addr=127.0.0.1:{self._metrics_port}"]
            return [VKNODE, f"--kubeconfig={kubeconfig}", *flags]
        if has_fleets(self._contestant):
            flags = ["--manage-all-nodes", "--node-lease-duration-seconds=40"]
            flags += ["--cidr=198.18.0.0/15"]
        else:
            (config := kubeconfig.with_name("mock.json")).write_text('{"bench-0": {}}')
            flags = ["--provider=mock", f"--provider-config={config}", "--nodename=bench-0"]
            flags += ["--disable-taint", "--metrics-addr=127.0.0.1:0"]
            self._env["APISERVER_CERT_LOCATION"] = str(kubeconfig.with_name("server.crt"))
            self._env["APISERVER_KEY_LOCATION"] = str(kubeconfig.with_name("server.key"))
        return [*shlex.split(self._contestant), f"--kubeconfig={kubeconfig}", *flags]


def _spawn(command, log, env):
    with log.open("a") as file:
        return psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, cwd=ROOT, env=env)
