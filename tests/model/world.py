"""What outlives an agent, in memory: the stored pods, and the runs of a back end."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import anyio

from tests.support.space import container
from vknode import ContainerRuntime, Ended, Gone, Provider, Run, Running, Waiting
from vknode.kube.errors import Conflict, NotFound
from vknode.kube.objects import container_statuses_of, is_terminal
from vknode.pods.controller import PodController, PodOptions
from vknode.provider_client import PingResult, ProviderClient, ProviderSpec

NODE = {"metadata": {"name": "n"}, "spec": {}, "status": {}}


class Faults(defaultdict):
    """By step, what happens at its next uses. `after X` is once X has taken effect."""

    def __init__(self, crash=None):
        super().__init__(list)
        self._crash = crash

    async def at(self, step):
        """Returns a bad answer to give, if any."""
        fault = self[step].pop(0) if self[step] else 0
        if isinstance(fault, BaseException):
            raise fault.with_traceback(None)
        if fault == "crash":
            self._crash()
            await anyio.sleep_forever()
        if isinstance(fault, int | float):
            return await anyio.sleep(fault)
        return fault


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


class Store:
    """The pods, with the few requests that the pod controller makes of them."""

    def __init__(self, faults):
        self.pods, self.history, self.violations, self.lag = {}, [], [], 0
        self._faults, self._watchers, self.events = faults, [], []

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
        items = json.loads(json.dumps([*self.pods.values()])) if "pods" in path else []
        return {"items": items, "metadata": {"resourceVersion": str(len(self.history))}}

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


class BackEnd:
    def __init__(self, faults):
        self.faults, self.runs, self.owners, self.starts = faults, {}, {}, Counter()
        self.ignores_term, self.observed_at, self.stops = False, [], []

    def provider(self, kind, **declarations):
        return type("Kind", (kind,), {"back_end": self, **declarations})


class _Calls:
    """The methods that are the same for whole pods and for containers."""

    poll_interval, settling_time, call_timeout = 3, 4, 20

    async def start(self, run, pod):
        back_end = self.back_end
        await back_end.faults.at("start")
        if run.key not in back_end.runs or not isinstance(self, ContainerRuntime):
            back_end.runs[run.key], back_end.owners[run.key] = Waiting(), (pod.name, run.container)
            back_end.starts[pod.name, run.container] += 1
        return await back_end.faults.at("after start") or self._state(run)

    async def observe(self, runs):
        self.back_end.observed_at.append(anyio.current_time())
        bad = await self.back_end.faults.at("observe")
        return {run.key: (run is runs[0] and bad) or self._state(run) for run in runs}

    async def stop(self, run, grace):
        back_end = self.back_end
        await back_end.faults.at("stop")
        back_end.stops.append((round(anyio.current_time()), round(grace)))
        alive = isinstance(back_end.runs.get(run.key), Waiting | Running)
        if alive and not (grace and back_end.ignores_term):
            back_end.runs[run.key] = Ended(exit_code=143 if grace else 137)
        await back_end.faults.at("after stop")

    async def remove(self, run):
        await self.back_end.faults.at("remove")
        if isinstance(self.back_end.runs.get(run.key), Ended):  # a live one has to be stopped
            del self.back_end.runs[run.key]

    async def discover(self):
        return [Run(key=key) for key in self.back_end.runs]

    def _state(self, run):
        if isinstance(state := self.back_end.runs.get(run.key, Gone()), Waiting):
            self.back_end.runs[run.key] = Running()  # by the next time that anyone asks
        return state


class WholePods(_Calls, Provider):
    runs_init_containers = True

    async def update(self, run, pod):
        await self.back_end.faults.at("update")


class SingleContainers(_Calls, ContainerRuntime):
    async def open_sandbox(self, run):
        await self.back_end.faults.at("update")
        return ["192.0.2.1"]


@asynccontextmanager
async def agent(store, kind, *, healthy=True):
    """The pod side of an agent. Cancelling its `scope` is a crash."""
    spec = ProviderSpec(
        cls=kind, name="k", config=None, node_names=("n",), first_node="n", state_dir=Path()
    )
    options = PodOptions(workers=2, resync_period=60, host_addresses=(), taint_keys=frozenset())
    connection = SimpleNamespace(requests=store, watches=store)
    provider = ProviderClient(spec, "cluster", ())
    provider.health.set(PingResult(healthy, "down"))
    pods = PodController(connection, store, provider, {"n": NODE}.get, options)
    async with provider.running(), anyio.create_task_group() as tasks:
        tasks.start_soon(pods.watch)
        tasks.start_soon(pods.run)
        yield SimpleNamespace(provider=provider, pods=pods, scope=tasks.cancel_scope)
        tasks.cancel_scope.cancel()
