"""A container runtime in virtual time, and a stand-in for the pod controller's polling."""

import inspect
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import anyio
import pytest
import structlog

from tests.support.back_end import KILLED, TERMINATED, BackEnd, Calls
from vknode import ContainerRuntime, Context, Ended, Run
from vknode.backend.client import ProviderClient
from vknode.backend.runner import callbacks_without_pods
from vknode.containers.runner import ContainerRunner
from vknode.pods.resolve.inputs import plain_pod

KEY = "vk1-0123456789-0123456789abcdef-0"


class Bench(BackEnd):
    """This is the fake back end with a script for each container, and a log of what happened."""

    def __init__(self):
        super().__init__()
        self.log = []  # (time, verb, container)
        self.scripts = {}  # by container: for each attempt, (seconds, exit code) or an error
        self.stop_takes = {}  # by container
        self.events = []
        self.answers = {}  # by the command of a probe or hook: a function of the time
        self.containers = self.instances
        self.runtime = type("Fake", (_Fake,), {"back_end": self})

    def create(self, run, pod):
        """Take the container's next step. A third item in it is an error to raise afterwards."""
        now = anyio.current_time()
        script = self.scripts.get(run.container) or [(float("inf"), 0)]
        step = script.pop(0) if len(script) > 1 else script[0]
        self.log.append((now, "start", run.container))
        if isinstance(step, Exception):
            raise step
        seconds, exit_code, *errors = step
        super().create(run, pod)
        self.instances[run.key].end_by(round(now) + seconds, _ended(exit_code))
        if errors:
            raise errors[0]

    def end_after_stop(self, run, grace):
        now = anyio.current_time()
        if grace:
            return int(now + self.stop_takes.get(run.container, 0)), _ended(TERMINATED)
        return now, _ended(KILLED)

    def times(self, verb, container):
        return [round(time) for time, *what in self.log if what == [verb, container]]

    def order(self, verb):
        return [(round(time), name) for time, what, name in self.log if what == verb]

    @asynccontextmanager
    async def pod(self, status=None, **spec):
        """Runs one pod on a new runner. `self.state` is its latest state."""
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
        runtime = self.runtime(context)
        client = ProviderClient(runtime, "fake", lambda key, problem: None)
        callbacks = replace(callbacks_without_pods(lambda key, state: None), resolve=self._resolve)
        self.provider = ContainerRunner(runtime, client, callbacks)
        self.run, pod = Run(key=KEY, manifest=manifest), plain_pod(manifest)
        async with client.lifespan(self.provider.lifespan()), anyio.create_task_group() as tasks:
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


def _ended(exit_code):
    return Ended(exit_code=exit_code, image_id="sha256:1")


class _Fake(Calls, ContainerRuntime):
    async def stop(self, run, grace):
        self.back_end.log.append((anyio.current_time(), "stop" if grace else "kill", run.container))
        return await super().stop(run, grace)

    async def pull(self, run, pod):
        self.back_end.log.append((anyio.current_time(), "pull", run.container))
        await self._step("pull", run)

    async def exec(self, run, command, streams):
        self.back_end.log.append((anyio.current_time(), "exec", command[0]))
        answer = self.back_end.answers[command[0]](round(anyio.current_time()))
        return await answer if inspect.isawaitable(answer) else answer


@pytest.fixture
def bench(virtual_clock):
    return Bench()
