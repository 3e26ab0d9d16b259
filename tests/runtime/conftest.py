"""A container runtime in virtual time, and a stand-in for the pod controller's polling."""

import inspect
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
import structlog

from vknode import ContainerRuntime, Context, Ended, Gone, Run, Running
from vknode.pods.resolve.inputs import plain_pod
from vknode.runtime.actions import Host
from vknode.runtime.adapter import RuntimeProvider

KEY = "vk1-0123456789-0123456789abcdef-0"


class Bench:
    def __init__(self):
        self.log = []  # (time, verb, container)
        self.scripts = {}  # by container: for each attempt, (seconds, exit code) or an error
        self.stop_takes = {}
        self.events = []
        self.answers = {}  # by the command of a probe or hook: a function of the time
        self.pulls = []  # errors to raise, or seconds to take
        self.containers = {}  # by key: [ends at, exit code]
        self.runtime = type("Fake", (_Fake,), {"bench": self})

    def times(self, verb, container):
        return [round(time) for time, *what in self.log if what == [verb, container]]

    def order(self, verb):
        return [(round(time), name) for time, what, name in self.log if what == verb]

    @asynccontextmanager
    async def pod(self, status=None, **spec):
        """Runs one pod on a new adapter. `self.state` is its latest state."""
        metadata = {"namespace": "ns", "name": "p", "uid": "u"}
        manifest = {"metadata": metadata, "spec": spec, "status": status or {}}
        context = Context(
            config=None,
            _nodes={"n": None},
            node_addresses=(),
            owner="o",
            log=structlog.get_logger(),
            changed=lambda key: None,
            node_changed=lambda name: None,
            _event=lambda key, reason, message, _: self.events.append((reason, message)),
            _state_dir=Path,
        )
        self.provider = RuntimeProvider(context, self.runtime, Host(resolve=self._resolve))
        self.run, pod = Run(key=KEY, manifest=manifest), plain_pod(manifest)
        async with self.provider.lifespan(), anyio.create_task_group() as tasks:
            tasks.start_soon(self._poll)
            self.state = await self.provider.start(self.run, pod)
            yield self
            tasks.cancel_scope.cancel()

    def edit(self, **spec):
        manifest = self.run.manifest
        self.run = replace(self.run, manifest=manifest | {"spec": manifest["spec"] | spec})
        self.provider.workers[KEY].run_containers(self.run)

    async def _resolve(self, run, addresses):
        return plain_pod(run.manifest)

    async def _poll(self):
        while True:
            await anyio.sleep_until(int(anyio.current_time()) + 1.001)
            self.state = (await self.provider.observe([self.run]))[KEY]


class _Fake(ContainerRuntime):
    async def start(self, run, pod):
        bench, now = self.bench, anyio.current_time()
        if run.key not in bench.containers:
            script = bench.scripts.get(run.container) or [(float("inf"), 0)]
            step = script.pop(0) if len(script) > 1 else script[0]
            bench.log.append((now, "start", run.container))
            if isinstance(step, Exception):
                raise step
            bench.containers[run.key] = [round(now) + step[0], step[1]]
            if len(step) > 2:
                raise step[2]
        return self._state(run)

    async def observe(self, runs):
        return {run.key: self._state(run) for run in runs}

    async def stop(self, run, grace):
        now, container = anyio.current_time(), self.bench.containers.get(run.key)
        self.bench.log.append((now, "stop" if grace else "kill", run.container))
        ends_at = int(now + self.bench.stop_takes.get(run.container, 0)) if grace else now
        if container and ends_at < container[0]:
            container[:] = ends_at, 143 if grace else 137
        return self._state(run)

    async def pull(self, run, pod):
        self.bench.log.append((anyio.current_time(), "pull", run.container))
        if isinstance(step := self.bench.pulls.pop(0) if self.bench.pulls else 0, Exception):
            raise step
        await anyio.sleep(step)

    async def exec(self, run, command, streams):
        self.bench.log.append((anyio.current_time(), "exec", command[0]))
        answer = self.bench.answers[command[0]](round(anyio.current_time()))
        return await answer if inspect.isawaitable(answer) else answer

    async def remove(self, run):
        self.bench.containers.pop(run.key, None)

    async def discover(self):
        return [Run(key=key) for key in self.bench.containers]

    def _state(self, run):
        if not (container := self.bench.containers.get(run.key)):
            return Gone()
        if container[0] > anyio.current_time():
            return Running()
        return Ended(exit_code=container[1], image_id="sha256:1")


@pytest.fixture
def bench(virtual_clock):
    return Bench()
