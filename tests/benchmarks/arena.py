"""One contestant on a control plane of its own, and the ways to load it and to measure it."""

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

from tests.benchmarks.floor import bare_node
from tests.benchmarks.wire import for_all, send, session, watch
from tests.deploy.cluster import DEPLOY
from tests.support.agents import ROOT, VKNODE, metric
from tests.support.api import LEASES, audit_log, condition, edited, seconds
from vknode.testing import ControlPlane

PODS = "/api/v1/namespaces/default/pods"
BURST_TIMEOUT = 60
"""How long a burst may take, per 2,000 pods."""


def kind_of(contestant):
    return Path(shlex.split(contestant)[0]).name


def has_fleets(contestant):
    return not kind_of(contestant).startswith("virtual-kubelet")


def _command(contestant, plane, nodes, kubeconfig):
    if contestant == "floor":
        return [sys.executable, "-m", "tests.benchmarks.floor", kubeconfig, str(nodes)]
    if contestant == "vknode":
        ports = ["--kubelet-port=0", "--metrics-addr=127.0.0.1:0"]
        return [
            VKNODE,
            f"--kubeconfig={kubeconfig}",
            "--node-name=bench",
            f"--nodes={nodes}",
            "--disable-taint",
            *ports,
        ]
    if has_fleets(contestant):
        flags = ["--manage-all-nodes", "--node-lease-duration-seconds=40", "--cidr=198.18.0.0/15"]
    else:
        (config := plane.kubeconfig.with_name("mock.json")).write_text('{"bench-0": {}}')
        flags = ["--provider=mock", f"--provider-config={config}", "--nodename=bench-0"]
        flags += ["--disable-taint", "--metrics-addr=127.0.0.1:0"]
    return [*shlex.split(contestant), f"--kubeconfig={kubeconfig}", *flags]


def _spawn(command, log, env):
    with log.open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=file, cwd=ROOT, env=env)


@asynccontextmanager
async def arena(contestant, nodes, *, as_account=False, flags=()):
    """Entered when every node is Ready and has its lease."""
    with ControlPlane() as plane:
        kubeconfig = plane.kubeconfig_for("contestant", groups=["system:masters"])
        if as_account:
            plane.kubectl("apply", f"--kustomize={DEPLOY / 'base'}")
            token = plane.kubectl("--namespace=vknode", "create", "token", "vknode").strip()
            edited(kubeconfig, kubeconfig, user={"token": token})
        command, log = _command(contestant, plane, nodes, kubeconfig), kubeconfig.with_name("log")
        env = os.environ | {"KUBECONFIG": str(kubeconfig), "HOME": str(log.parent)}
        if not has_fleets(contestant):  # it will not start without a serving certificate
            env["APISERVER_CERT_LOCATION"] = str(log.with_name("server.crt"))
            env["APISERVER_KEY_LOCATION"] = str(log.with_name("server.key"))
        await asyncio.sleep(2)  # for the controllers to finish starting
        with _spawn([*command, *flags], log, env) as process:
            try:
                async with session(plane.kubeconfig) as client:
                    ring = Arena(plane, client, psutil.Process(process.pid), nodes, log)
                    if kind_of(contestant).startswith("kwok"):  # it only manages Nodes
                        await asyncio.sleep(2)
                        await for_all(range(nodes), ring.create_node)
                    await ring.wait_for_nodes()
                    yield ring
            finally:
                process.kill()


class Arena:
    def __init__(self, plane, client, process, nodes, log):
        self._plane, self._client, self._process, self._nodes, self._log = (
            plane,
            client,
            process,
            nodes,
            log,
        )
        self._serial = 0

    async def create_node(self, number):
        await send(self._client, "POST", "/api/v1/nodes", bare_node(f"bench-{number}"))

    async def wait_for_nodes(self):
        for _ in range(600):
            await asyncio.sleep(0.5)
            assert self._process.status() != "zombie", self._log.read_text()[-2000:]
            page = await send(self._client, "GET", f"{LEASES}?limit=1")
            if len(page["items"]) + page["metadata"].get("remainingItemCount", 0) == self._nodes:
                nodes = (await send(self._client, "GET", "/api/v1/nodes"))["items"]
                if all(condition(node).get("status") == "True" for node in nodes):
                    return
        raise TimeoutError("the nodes did not become Ready")

    def writes(self, *kinds):
        """The time and the object's name, of each write of a (verb, resource) that succeeded."""
        with audit_log(self._plane).open() as lines:
            for entry in (json.loads(line) for line in lines if line.endswith("\n")):
                about = entry.get("objectRef", {})
                resource = "/".join(filter(None, map(about.get, ("resource", "subresource"))))
                if (entry["verb"], resource) in kinds and entry["responseStatus"]["code"] < 300:
                    yield seconds(entry["stageTimestamp"]), about.get("name")

    def registration_time(self):
        kinds = [
            ("create", "nodes"),
            ("create", "leases"),
            ("patch", "nodes/status"),
            ("update", "nodes/status"),
        ]
        times = [moment for moment, _ in self.writes(*kinds)]
        return max(times) - min(times)

    def longest_gap(self, since):
        """Between two renewals of one lease, or since its last."""
        now, renewals = time.time(), defaultdict(list)
        for moment, name in self.writes(("create", "leases"), ("update", "leases")):
            renewals[name].append(moment)
        return max(
            b - a for times in renewals.values() for a, b in pairwise([*times, now]) if b > since
        )

    def cpu(self):
        return sum(self._process.cpu_times()[:2])

    def mebibytes(self):
        return self._process.memory_info().rss / 2**20

    def tasks(self):
        lines = (json.loads(line) for line in self._log.read_text().splitlines())
        return metric(
            next(x["port"] for x in lines if x["event"] == "health.listening"), "vknode_tasks"
        )

    async def run_pods(self, count, *, pause=None):
        """When each was seen bound, and when Ready. With a `pause`, one follows another."""
        names = [f"pod-{self._serial + number}" for number in range(count)]
        self._serial += count
        bound, ready, progress = {}, {}, asyncio.Event()

        async def follow(version):
            async for kind, pod in watch(self._client, PODS, version):
                name, now = pod["metadata"]["name"], time.monotonic()
                if kind == "ADDED":
                    bound[name] = now
                elif name in bound and condition(pod).get("status") == "True":
                    ready.setdefault(name, now)
                    progress.set()

        async def reach(total):
            while len(ready) < total:
                progress.clear()
                await progress.wait()

        following = asyncio.create_task(follow(await self._version()))
        try:
            async with asyncio.timeout(BURST_TIMEOUT * max(1, count / 2000)):
                if pause is None:
                    await for_all(names, self._create_pod)
                for number, name in enumerate(names if pause else (), start=1):
                    await self._create_pod(name)
                    await reach(number)
                    await asyncio.sleep(pause)
                await reach(count)
        except TimeoutError:
            pass  # the caller sees how many made it
        following.cancel()
        return bound, ready

    async def create_pods(self, count, command):
        names = [f"pod-{number}" for number in range(count)]
        await for_all(names, lambda name: self._create_pod(name, command))

    async def run_to_success(self, count, command):
        version, succeeded = await self._version(), set()
        await self.create_pods(count, command)
        async with asyncio.timeout(15 * BURST_TIMEOUT):
            async for _, pod in watch(self._client, PODS, version):
                assert pod["status"]["phase"] != "Failed", pod["status"]
                if pod["status"]["phase"] == "Succeeded":
                    succeeded.add(pod["metadata"]["name"])
                if len(succeeded) == count:
                    return
        raise ConnectionError("the watch has ended")

    async def delete_pods(self, names):
        await for_all(names, lambda name: send(self._client, "DELETE", f"{PODS}/{name}"))
        async with asyncio.timeout(5 * BURST_TIMEOUT):
            while (await send(self._client, "GET", f"{PODS}?limit=1"))["items"]:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def _version(self):
        return (await send(self._client, "GET", f"{PODS}?limit=1"))["metadata"]["resourceVersion"]

    async def _create_pod(self, name, command=None):
        node = f"bench-{int(name.partition('-')[2]) % self._nodes}"
        spec = {
            "nodeName": node,
            "containers": [{"name": "main", "image": "example.invalid/app:1"}],
        }
        if command:
            spec["containers"][0]["command"], spec["restartPolicy"] = command, "Never"
        await send(self._client, "POST", PODS, {"metadata": {"name": name}, "spec": spec})
