"""The suite catches providers that are broken on purpose, and says how."""

import asyncio
import threading
import time

import pytest

from vknode import Ended, Gone, LogChunk, Provider, Run, Running, Stats
from vknode.testing import Conformance


class Sound(Provider):
    runs = None
    settling_time = 0

    def name(self, run):
        return run.key

    async def start(self, run, pod):
        ends = "exit 7" in pod.containers[0].command
        self.runs[self.name(run)] = Ended(exit_code=7) if ends else Running(handle="job")
        return self.runs[self.name(run)]

    async def observe(self, runs):
        return {run.key: self.runs.get(self.name(run), Gone()) for run in runs}

    async def stop(self, run, grace):
        self.runs.pop(self.name(run), None)

    async def discover(self):
        return [Run(key=key) for key in self.runs]


class StopsOnce(Sound):
    async def stop(self, run, grace):
        del self.runs[run.key]


class NeverGone(Sound):
    async def observe(self, runs):
        return {run.key: self.runs[run.key] for run in runs if run.key in self.runs}


class StartsLate(Sound):
    async def start(self, run, pod):
        asyncio.get_running_loop().call_later(0.05, self.runs.setdefault, run.key, Running())
        return Running()


class ListsLate(Sound):
    async def start(self, run, pod):
        asyncio.get_running_loop().call_later(0.3, self.runs.setdefault, run.key, Running())
        return Running()


class Spins(Sound):
    async def start(self, run, pod):
        threading.Event().wait(2)
        return await super().start(run, pod)


class NamesByPod(Sound):
    def name(self, run):
        return run.manifest["metadata"]["name"]


class Forgets(Sound):
    def __init__(self, context):
        super().__init__(context)
        self.runs = {}


class NeedsItsHandle(Sound):
    async def observe(self, runs):
        return await super().observe([run for run in runs if run.handle])


class NeedsAManifest(Sound):
    def name(self, run):
        return run.manifest["metadata"] and run.key


class Blocks(Sound):
    async def start(self, run, pod):
        time.sleep(2)  # noqa: ASYNC251
        return await super().start(run, pod)


class AlwaysSucceeds(Sound):
    async def observe(self, runs):
        return {run.key: Ended(exit_code=0) for run in runs}


class Careless(Sound):
    async def logs(self, run, options):
        yield LogChunk(data="hello\n")

    async def exec(self, run, command, streams):
        return 0

    async def attach(self, run, streams):
        pass

    async def port_forward(self, run, port):
        return None

    async def stats(self, node, runs):
        return Stats()

    async def describe_node(self, name):
        return {}

    async def update(self, run, pod):
        self.runs.clear()


def run(provider, word, directory, timeout=0.5):
    suite = Conformance()
    suite.provider, suite.timeout = type("Fresh", (provider,), {"runs": {}}), timeout
    (name,) = (method for method in dir(suite) if method.startswith("test_") and word in method)
    getattr(suite, name)(directory)


@pytest.mark.parametrize(
    ("provider", "test", "words"),
    [
        (StopsOnce, "repeated", "stop must accept .* KeyError"),
        (NeverGone, "unknown_key", "must be Gone.* nothing for it"),
        (StartsLate, "right_after", "must not come up"),
        (NamesByPod, "same_name", "name things by run.key"),
        (Forgets, "adopts", "a new instance must find it"),
        (NeedsItsHandle, "adopts", "by its key alone"),
        (NeedsAManifest, "orphan", "stop must accept"),
        (Blocks, "exit_code", "(?s)blocked the event loop.*time.sleep"),
        (Spins, "exit_code", "(?s)blocked the event loop.*threading.Event"),
        (ListsLate, "settling_time", "Gone for 0..s after start.* Raise settling_time"),
        (AlwaysSucceeds, "exit_code", "not with 0"),
        (Careless, "logs", "LogChunks of bytes"),
        (Careless, "exec", "exec must keep"),
        (Careless, "attach", "attach must join"),
        (Careless, "port_forward", "must return a ByteStream"),
        (Careless, "stats", "stats must give usage"),
        (Careless, "describe_node", "must return a NodeDescription"),
        (Careless, "update", "must leave the run running"),
    ],
)
def test_a_fault_is_named(provider, test, words, tmp_path):
    if provider is not Careless:
        run(Sound, test, tmp_path)
    with pytest.raises(AssertionError, match=words):
        run(provider, test, tmp_path)


def test_a_lag_within_the_settling_time_is_pointed_out_and_fails_nothing(tmp_path):
    patient = type("Patient", (ListsLate,), {"settling_time": 3})
    with pytest.warns(UserWarning, match="Gone for 0..s after start"):
        run(patient, "settling_time", tmp_path, timeout=10)
    run(patient, "right_after", tmp_path, timeout=10)


def test_a_loop_that_is_held_up_by_something_else_is_not_blamed_on_the_provider(tmp_path):
    class OnABusyMachine(Sound):
        async def start(self, run, pod):
            asyncio.get_running_loop().call_soon(threading.Event().wait, 2)
            await asyncio.sleep(0.1)
            return await super().start(run, pod)

    run(OnABusyMachine, "exit_code", tmp_path, timeout=10)
