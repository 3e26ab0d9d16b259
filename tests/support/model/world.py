"""What outlives an agent, in memory: the stored pods, and the runs of a back end."""

import asyncio
import json
import math
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from tests.support.back_end import BackEnd, Calls
from tests.support.space import container
from vknode import ContainerRuntime, Ended, Provider, Running, Waiting
from vknode.backend.hosted import HostedProvider, PingResult
from vknode.backend.loading import ProviderSpec
from vknode.concurrency.tenure import Tenure
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.errors import Conflict, NotFound
from vknode.kube.objects import container_statuses_of, is_terminal
from vknode.plan import make_runner
from vknode.pods.controller import PodController, PodOptions

NODE = {"metadata": {"name": "n"}, "spec": {}, "status": {}}


def forbidden(old, new):
    """Why the API server would refuse this status, or why it must never be written."""
    policy, before = old["spec"]["restartPolicy"], container_statuses_of(old)
    sidecars = [c["name"] for c in old["spec"].get("initContainers", ()) if "restartPolicy" in c]
    if is_terminal(old) and new["status"]["phase"] != old["status"]["phase"]:
        yield "a terminal phase was changed"
    for entry in new["status"].get("podIPs", ()):
        try:
            ip_address(entry["ip"])
        except ValueError:
            yield f"{entry} is no address"
    for name, status in container_statuses_of(new).items():
        ended = status["state"].get("terminated")
        if ended and type(ended["exitCode"]) is not int:
            yield f"{name} has the exit code {ended['exitCode']!r}"
        if is_terminal(new) and "running" in status["state"]:
            yield f"{name} runs in a pod that has ended"
        if status["restartCount"] < before.get(name, {}).get("restartCount", 0):
            yield f"the restart count of {name} went down"
        was = before.get(name, {}).get("state", {}).get("terminated")
        final = was and (policy == "Never" or (policy == "OnFailure" and was["exitCode"] == 0))
        if final and not ended and name not in sidecars:
            yield f"{name} left the state terminated"


class Leases(dict):
    """By name, behind compare-and-swap."""

    async def find(self, path):
        return self.get(path.rpartition("/")[2])

    async def create(self, path, lease):
        return await self.replace(path, lease)

    async def replace(self, path, lease):
        metadata = lease["metadata"]
        version = self.get(metadata["name"], {}).get("metadata", {}).get("resourceVersion", 0)
        if metadata.get("resourceVersion", 0) != version:
            raise Conflict(409, "the object has been modified")
        self[metadata["name"]] = lease | {"metadata": metadata | {"resourceVersion": version + 1}}
        return self[metadata["name"]]


class Store:
    """The pods and leases, with the few requests that an agent makes of them."""

    def __init__(self, faults):
        self.pods, self.history, self.violations, self.lag = {}, [], [], 0
        self._faults, self._watchers, self.events = faults, [], []
        self.nodes = ["n"]
        self.leases = Leases()
        self.is_behind = False

    def create(self, name, policy="Never", **spec):
        defaults = {
            "nodeName": "n",
            "containers": [container()],
            "terminationGracePeriodSeconds": 9,
        }
        metadata = {"namespace": "ns", "name": name, "uid": name}
        spec = defaults | spec | {"restartPolicy": policy}
        self.put({"metadata": metadata, "spec": spec, "status": {"phase": "Pending"}}, "ADDED")

    def ask_to_delete(self, name, grace):
        pod = self.pods[name]
        grace = min(grace, pod["metadata"].get("deletionGracePeriodSeconds", grace))
        deletion = {"deletionTimestamp": "now", "deletionGracePeriodSeconds": grace}
        self.put(pod | {"metadata": pod["metadata"] | deletion}, "MODIFIED" if grace else "DELETED")

    def forget(self, uid):
        pass

    def record(self, subject, reason, message, *, warning):
        self.events.append((subject.name, reason, warning))

    def put(self, pod, kind="MODIFIED"):
        pod = json.loads(json.dumps(pod))
        pod["metadata"]["resourceVersion"] = str(len(self.history) + 1)
        self.pods[pod["metadata"]["name"]] = pod
        self.history.append(json.dumps({"type": kind, "object": pod}))
        if kind == "DELETED":
            del self.pods[pod["metadata"]["name"]]
        for watcher in self._watchers:
            watcher.set()
        return json.loads(json.dumps(pod))

    async def get(self, path, query):
        node = query.get("fieldSelector", "").rpartition("=")[2]
        items = [NODE] if "nodes" in path and node in self.nodes else []
        if "pods" in path:
            items = [pod for pod in self.pods.values() if node in ("", pod["spec"]["nodeName"])]
        listed = {"items": items, "metadata": {"resourceVersion": str(len(self.history))}}
        return json.loads(json.dumps(listed))

    @asynccontextmanager
    async def watch(self, path, query):
        async def events(seen):
            while True:
                while "pods" in path and seen < len(self.history):
                    await anyio.sleep(self.lag)
                    seen += 1
                    yield json.loads(self.history[seen - 1])
                await changed.wait()
                changed.clear()

        self._watchers.append(changed := asyncio.Event())
        yield events(int(query["resourceVersion"]))

    async def patch(self, path, body):
        await self._faults.at("write")
        old = self._find(path.split("/")[-2], body["metadata"])
        conditions = {c["type"]: c for c in old["status"].get("conditions", ())}
        conditions |= {c["type"]: c for c in body["status"].get("conditions", ())}
        status = old["status"] | body["status"] | {"conditions": [*conditions.values()]}
        for key in status.keys() & {"podIPs", "hostIPs"}:
            status[key] = [entry for entry in status[key] if "ip" in entry]
        status["conditions"] = [_without_nulls(c) for c in status["conditions"]]
        new = old | {"status": _without_nulls(status)}
        self.violations += forbidden(old, new)
        answer = self.put(new) if new != old else json.loads(json.dumps(old))
        await self._faults.at("after write")
        return answer

    async def delete(self, path, uid):
        await self._faults.at("write")
        pod = self._find(path.split("/")[-1], {"uid": uid})
        if not is_terminal(pod):
            self.violations.append("a pod was deleted before its end was published")
        self.put(pod, "DELETED")
        await self._faults.at("after write")

    def _find(self, name, preconditions):
        if not (pod := self.pods.get(name)):
            raise NotFound(404, "not found")
        if any(pod["metadata"][key] != value for key, value in preconditions.items()):
            raise Conflict(409, "the object has been modified")
        return pod


def _without_nulls(fields):
    return {key: value for key, value in fields.items() if value is not None}


class AuditedBackEnd(BackEnd):
    """This keeps the records that the invariants need. A new run waits until it is first seen."""

    def __init__(self, faults):
        super().__init__(faults)
        self.first_state = Waiting()
        self.ignores_term = False
        self.owners = {}
        """This has the names of the pod and the container, for every key that there has been."""
        self.starts = Counter()
        """This counts the runs that were created, by the names of the pod and the container."""
        self.callers = []
        """Each provider that has started a run or stopped a live one, with the pod's name."""
        self.doubled = set()
        """The pods or containers that were started while they had a live run."""
        self.failed_starts = set()
        """The pods for which `start` has failed, or has taken too long for any drain."""

    def provider(self, kind, **declarations):
        return type("Kind", (kind,), {"back_end": self, **declarations})

    def live_keys(self):
        return [key for key, state in self.runs.items() if not isinstance(state, Ended)]

    def create(self, run, pod):
        owner = pod.name, run.container
        if any(self.owners[key] == owner for key in self.live_keys()):
            self.doubled.add(owner)
        self.owners[run.key] = owner
        self.starts[owner] += 1
        super().create(run, pod)

    def state_of(self, key):
        state = super().state_of(key)
        if isinstance(state, Waiting):
            self.instances[key].state = Running()  # by the next time that anyone asks
        return state

    def end_after_stop(self, run, grace):
        if grace and self.ignores_term:
            return math.inf, None
        return super().end_after_stop(run, grace)


class _Calls(Calls):
    """These note who calls. They are the same for whole pods and for containers."""

    poll_interval, settling_time, call_timeout = 3, 4, 20

    async def start(self, run, pod):
        back_end = self.back_end
        back_end.callers.append((self, pod.name))
        if back_end.faults["start"][:1] not in ([], [0.5], [8]):
            back_end.failed_starts.add(pod.name)
        return await super().start(run, pod)

    def _stop_now(self, run, grace):
        back_end = self.back_end
        if run.key in back_end.live_keys():
            pod_name, _ = back_end.owners[run.key]
            back_end.callers.append((self, pod_name))
        super()._stop_now(run, grace)

    def _answer_to_stop(self, run):
        """The contract allows no answer, and then the agent has to observe the end."""
        return


class WholePods(_Calls, Provider):
    runs_init_containers = True

    async def update(self, run, pod):
        await self.back_end.faults.at("update")


class SingleContainers(_Calls, ContainerRuntime):
    async def open_sandbox(self, run):
        await self.back_end.faults.at("update")
        return ["192.0.2.1"]


KINDS = pytest.mark.parametrize("kind", [WholePods, SingleContainers])


def phases(store):
    return [pod["status"]["phase"] for pod in store.pods.values()]


@asynccontextmanager
async def agent(store, kind, *, healthy=True, managing=False):
    """The pod side of an agent. Cancelling its `scope` is a crash.

    It has the node `n`, unless it is `managing`: then the caller takes the nodes.
    """
    names = () if managing else ("n",)
    spec = ProviderSpec(
        cls=kind, name="k", config=None, node_names=names, first_node="n", state_dir=Path()
    )
    options = PodOptions(
        workers=2, resync_period=60, host_addresses=(), roster="roster" if managing else None
    )
    on_pods = {verb: getattr(store, verb) for verb in ("get", "patch", "delete")}
    on_leases = {verb: getattr(store.leases, verb) for verb in ("find", "create", "replace")}
    requests = SimpleNamespace(**on_pods, **on_leases)
    requests.find_by_name = partial(Client.find_by_name, requests)
    connection = Connection(heartbeats=store, requests=requests, watches=store, sessions=None)
    provider = HostedProvider(spec, "cluster", ())
    provider.nodes.update(dict.fromkeys(["n", "m"], NODE))
    provider.health.set(PingResult(healthy, "down"))
    pods = PodController(connection, store, provider, make_runner, options)
    for name in names:
        pods.take(name, Tenure())
    async with provider.running(pods.runner), anyio.create_task_group() as tasks:
        tasks.start_soon(pods.watch)
        tasks.start_soon(pods.run)
        yield SimpleNamespace(provider=provider, pods=pods, scope=tasks.cancel_scope)
        tasks.cancel_scope.cancel()
