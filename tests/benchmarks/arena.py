"""One contestant on a control plane of its own, and the ways to measure it from outside."""

import asyncio
import json
import os
import pstats
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

import psutil

from tests.benchmarks.load import Load
from tests.support.agents import ROOT, VKNODE, metric
from tests.support.api import audit_log, edited, seconds
from tests.support.deploy.cluster import DEPLOY
from tests.support.releases import SECOND, code_of
from tests.support.wire import session
from vknode.dev.control_plane.ports import reserve_port
from vknode.testing import ControlPlane

LAST_RELEASE = "0.2.0"
"""The contestant that runs that release's code."""
PROFILES = ROOT / "build" / "profiles"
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
async def arena(contestant, nodes, *, as_account=False, flags=(), counted=False):
    """Entered when every node is Ready and has its lease. A `counted` one has a `profile`."""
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
            if counted:
                ring.count_calls()
            try:
                await ring.join()
                yield ring
            except TimeoutError as error:
                raise TimeoutError(f"{contestant}:\n{ring.log.read_text()[-2000:]}") from error
            finally:
                ring.stop()


class Arena:
    def __init__(self, plane, load, contestant, nodes, kubeconfig, flags, name="bench"):
        self.load, self.log = load, kubeconfig.with_name(f"{name}.log")
        self._name, self._kubeconfig = name, kubeconfig
        self._plane, self._contestant, self._metrics_port = plane, contestant, reserve_port()
        self._env = os.environ | {"KUBECONFIG": str(kubeconfig), "HOME": str(self.log.parent)}
        self._command = [*self._command_for(nodes, kubeconfig), *flags]
        self.process = self.time_to_join = None

    def count_calls(self):
        script = Path(__file__).with_name("counted.py")
        self._command[:1] = [sys.executable, "-P", script, self.log.with_suffix(".pstats")]

    async def profile(self, keep_as=None):
        """Return the profile of the calls since the last one, and keep it if it gets a name."""
        path = self.log.with_suffix(".pstats")
        path.unlink(missing_ok=True)
        self.process.send_signal(signal.SIGUSR1)
        async with asyncio.timeout(30):
            while not path.exists():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
        profile = pstats.Stats(str(path))
        if keep_as:
            PROFILES.mkdir(parents=True, exist_ok=True)
            profile.dump_stats(PROFILES / f"{self._contestant}-{keep_as}.pstats")
        return profile

    async def join(self):
        """KWOK creates no Nodes, so it starts first, and is timed from the first one created."""
        begin = self.start
        if kind_of(self._contestant).startswith("kwok"):
            await self.start()
            await asyncio.sleep(2)
            begin = self.load.create_nodes
        self.time_to_join = await self.load.time_to_join(begin)

    @asynccontextmanager
    async def rival(self, name, flags):
        """Another agent, with one node, on the same control plane."""
        load = self.load.on([f"{name}-0"], name)
        ring = Arena(self._plane, load, self._contestant, 1, self._kubeconfig, flags, name)
        try:
            await ring.join()
            yield ring
        finally:
            ring.stop()

    async def start(self):
        self.process = _spawn(self._command, self.log, self._env)

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait(60)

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

    def kubectl(self, *arguments):
        """Returns the words of a kubectl command, for the administrator."""
        plane = self._plane
        return [plane.bin_dir / "kubectl", f"--kubeconfig={plane.kubeconfig}", *arguments]

    def cpu(self):
        return sum(self.process.cpu_times()[:2])

    def cpu_of_control_plane(self):
        children = psutil.Process().children()
        components = [child for child in children if child.name().startswith(("etcd", "kube-"))]
        return sum(sum(component.cpu_times()[:2]) for component in components)

    async def cpu_at_rest(self, duration=30):
        """As a share of one core, once every node has fallen into step."""
        await asyncio.sleep(15)
        before = self.cpu()
        await asyncio.sleep(duration)
        return (self.cpu() - before) / duration

    def mebibytes(self):
        return self.process.memory_info().rss / 2**20

    def metric(self, name):
        return metric(self._metrics_port, name)

    def _command_for(self, nodes, kubeconfig):
        if self._contestant == "floor":
            return [sys.executable, "-m", "tests.benchmarks.floor", kubeconfig, str(nodes)]
        if self._contestant == LAST_RELEASE:
            self._env |= code_of(SECOND)
        if self._contestant in ("vknode", LAST_RELEASE):
            flags = [f"--node-name={self._name}", f"--nodes={nodes}", "--disable-taint"]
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
