"""A provider for a cloud API, which is played by an object that the test steers.

Creates can be slow, rate-limited or fail in any way; instances can be pre-empted or vanish.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import anyio

from vknode import Ended, Gone, Pod, Provider, Run, Running, State


@dataclass
class Instance:
    pod: Pod | None
    state: State


class Cloud:
    def __init__(self, **declarations):
        self.instances, self.created, self.calls, self.graces = {}, [], Counter(), []
        self.faults = defaultdict(list)  # by step: errors to raise, or seconds to take
        self.stop_takes = 0
        self.state = Running(addresses=["198.51.100.7"])
        self.overlaps, self.context = [], None
        self.provider = type("Cloud", (_CloudProvider,), {"cloud": self, **declarations})

    def only(self):
        (instance,) = self.instances.values()
        return instance

    def set_all(self, state):
        for key, instance in list(self.instances.items()):
            instance.state = state
            self.context.changed(key)

    async def step(self, name):
        self.calls[name] += 1
        fault = self.faults[name].pop(0) if self.faults[name] else 0
        if isinstance(fault, BaseException):
            raise fault
        with anyio.CancelScope(shield=fault < 10):  # as a request in a thread would be
            await anyio.sleep(fault)


class _CloudProvider(Provider):
    volume_kinds = ("configMap", "secret", "downwardAPI", "projected", "emptyDir")
    poll_interval = 0.2
    settling_time = 0.3

    def __init__(self, context):
        super().__init__(context)
        self.cloud.context, self._in_call, self._ends_at = context, set(), {}

    async def _step(self, name, *runs):
        keys = {run.key for run in runs}
        self.cloud.overlaps += keys & self._in_call
        self._in_call |= keys
        try:
            await self.cloud.step(name)
        finally:
            self._in_call -= keys

    async def ping(self):
        await self._step("ping")

    async def start(self, run, pod):
        await self._step("start", run)
        if not (self.idempotent_start and run.key in self.cloud.instances):
            self.cloud.created.append(pod.uid)
            self.cloud.instances[run.key] = Instance(pod, self.cloud.state)
        await self._step("started", run)
        return self._state(run)

    async def observe(self, runs):
        await self._step("observe", *runs)
        return {run.key: self._state(run) for run in runs}

    async def update(self, run, pod):
        await self._step("update", run)
        self.cloud.instances[run.key].pod = pod

    async def stop(self, run, grace):
        await self._step("stop", run)
        self.cloud.graces.append(grace)
        ends_at = anyio.current_time() + min(grace, self.cloud.stop_takes)
        self._ends_at[run.key] = min(ends_at, self._ends_at.get(run.key, ends_at))
        return self._state(run)

    async def remove(self, run):
        await self._step("remove", run)
        self.cloud.instances.pop(run.key, None)

    async def discover(self):
        await self._step("discover")
        return [Run(key=key) for key in self.cloud.instances]

    def _state(self, run):
        if not (instance := self.cloud.instances.get(run.key)):
            return Gone()
        stopped = self._ends_at.get(run.key, float("inf")) <= anyio.current_time()
        if stopped and not isinstance(instance.state, Ended):
            instance.state = Ended(exit_code=143)
        return instance.state
