"""The load, and the stopwatch: an ordinary client that creates objects and watches them."""

import asyncio
import statistics
import time

from tests.benchmarks.floor import bare_node
from tests.support.api import LEASES, condition
from tests.support.wire import for_all, send, watch

NODES, PODS = "/api/v1/nodes", "/api/v1/namespaces/default/pods"
SERVICES = "/api/v1/namespaces/default/services"
BURST_TIMEOUT = 90
"""How long a burst may take, per 2,000 pods."""
PLAIN = {"containers": [{"name": "main", "image": "example.invalid/app:1"}]}


def is_ready(obj):
    return condition(obj).get("status") == "True"


class Load:
    def __init__(self, client, nodes, prefix="pod"):
        """`nodes` are the names, over which pods are spread."""
        self._client, self._nodes, self._serial = client, nodes, 0
        self._prefix = prefix

    def on(self, nodes, prefix):
        """A load for other nodes, whose pods have names of their own."""
        return Load(self._client, nodes, prefix)

    async def create_nodes(self):
        await for_all(self._nodes, lambda name: send(self._client, "POST", NODES, bare_node(name)))

    async def create_services(self, count):
        def create(number):
            service = {"metadata": {"name": f"s-{number}"}, "spec": {"ports": [{"port": 80}]}}
            return send(self._client, "POST", SERVICES, service)

        await for_all(range(count), create)

    async def time_to_join(self, begin):
        """From the call of `begin` until every node has been seen Ready, and with a lease."""

        async def until_all(path, version, condition):
            missing = set(self._nodes)
            async for _, obj in watch(self._client, path, version):
                if condition(obj):
                    missing.discard(obj["metadata"]["name"])
                if not missing:
                    return

        versions = await self._version(NODES), await self._version(LEASES)
        began = time.monotonic()
        async with asyncio.timeout(60 + len(self._nodes) / 20), asyncio.TaskGroup() as tasks:
            tasks.create_task(until_all(NODES, versions[0], is_ready))
            tasks.create_task(until_all(LEASES, versions[1], bool))
            await begin()
        return time.monotonic() - began

    async def burst(self, count, spec=PLAIN):
        """The seconds from the first pod's creation until the last is Ready. None if too long."""
        bound, ready = await self.run_pods(count, spec)
        return max(ready.values()) - min(bound.values()) if len(ready) == count else None

    async def one_by_one(self, count, spec=PLAIN, pause=0.02):
        """The median and the 99th percentile of the milliseconds from bound to Ready."""
        bound, ready = await self.run_pods(count, spec, pause=pause)
        delays = [1000 * (ready[name] - bound[name]) for name in ready]
        percentiles = statistics.quantiles(delays, n=100, method="inclusive")
        return percentiles[49], percentiles[98]

    async def run_pods(self, count, spec=PLAIN, *, pause=None, timeout=None):
        """When each was seen bound, and when Ready. With a `pause`, one follows another."""
        numbers = range(self._serial, self._serial + count)
        self._serial += count
        bound, ready, progress = {}, {}, asyncio.Event()

        async def follow(version):
            async for kind, pod in watch(self._client, PODS, version):
                name, now = pod["metadata"]["name"], time.monotonic()
                if kind == "ADDED":
                    bound[name] = now
                elif name in bound and is_ready(pod):
                    ready.setdefault(name, now)
                    progress.set()

        async def reach(total):
            while len(ready) < total:
                progress.clear()
                await progress.wait()

        following = asyncio.create_task(follow(await self._version(PODS)))
        try:
            async with asyncio.timeout(timeout or BURST_TIMEOUT * max(1, count / 2000)):
                if pause is None:
                    await for_all(numbers, lambda number: self._create_pod(number, spec))
                for total, number in enumerate(numbers if pause else (), start=1):
                    await self._create_pod(number, spec)
                    await reach(total)
                    await asyncio.sleep(pause)
                await reach(count)
        except TimeoutError:
            pass  # the caller sees how many made it
        following.cancel()
        return bound, ready

    async def create_pods(self, count, spec):
        await for_all(range(count), lambda number: self._create_pod(number, spec))

    async def run_to_success(self, count, spec):
        version, succeeded = await self._version(PODS), set()
        await self.create_pods(count, spec)
        async with asyncio.timeout(10 * BURST_TIMEOUT):
            async for _, pod in watch(self._client, PODS, version):
                assert pod["status"]["phase"] != "Failed", pod["status"]
                if pod["status"]["phase"] == "Succeeded":
                    succeeded.add(pod["metadata"]["name"])
                if len(succeeded) == count:
                    return

    async def delete_pods(self):
        await send(self._client, "DELETE", PODS)
        async with asyncio.timeout(5 * BURST_TIMEOUT):
            while (await send(self._client, "GET", f"{PODS}?limit=1"))["items"]:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def _version(self, path):
        return (await send(self._client, "GET", f"{path}?limit=1"))["metadata"]["resourceVersion"]

    async def _create_pod(self, number, spec):
        spec = spec | {"nodeName": self._nodes[number % len(self._nodes)]}
        pod = {"metadata": {"name": f"{self._prefix}-{number}"}, "spec": spec}
        await send(self._client, "POST", PODS, pod)


def running(*command, image="example.invalid/app:1"):
    """The spec of a pod that runs a command once."""
    container = {"name": "main", "image": image, "command": command}
    return {"containers": [container], "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
