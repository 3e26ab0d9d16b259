"""The suite catches the mistakes that a provider for a batch scheduler invites.

The scheduler is a small one that runs real processes. Like Slurm, it has a queue, can be out of
reach, forgets jobs that have ended, and says 0 for the exit code of a job that it has killed.
"""

import os
import shlex
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace

import anyio
import pytest
from anyio.to_thread import run_sync

from tests.support.waiting import until
from vknode import Ended, Gone, LogChunk, Provider, Running, Waiting
from vknode.testing import Conformance


class Scheduler:
    def __init__(self):
        self.held = self.away = False
        self.queued, self.started, self._lock = {}, {}, threading.Lock()

    def dispatch(self):
        with self._lock:
            while self.queued and not self.held:
                name, launch = self.queued.popitem()
                self.started[name] = launch()

    def state(self, name):
        if self.away:
            raise ConnectionError("the controller does not answer")
        with self._lock:
            if name not in self.started:
                return "queued" if name in self.queued else "unknown"
            code = self.started[name].poll()
        return "running" if code is None else "killed" if code < 0 else code

    def signal(self, name, number):
        if self.state(name) == "running":
            os.killpg(self.started[name].pid, number)


class Sound(Provider):
    """Mounts are paths in the job's directory, put in place of the pod's in its command."""

    volume_kinds, runs_init_containers = ("configMap",), True
    scheduler = None

    def directory(self, run):
        return self.context.state_dir / run.key

    def script(self, run, pod):
        commands = [
            shlex.join(["env", *map("=".join, c.env.items()), *c.command, *c.args])
            for c in (*pod.init_containers, *pod.containers)
        ]
        script = " && ".join([*commands[:-1], f"exec {commands[-1]}"])
        for mount in pod.containers[0].mounts:
            script = script.replace(f"{mount.path}/", f"{self.directory(run)}/")
        return script

    def write_files(self, run, pod):
        for volume in pod.volumes.values():
            for path, file in volume.files.items():
                (self.directory(run) / path).write_bytes(file.data)

    async def start(self, run, pod):
        def launch():
            with (directory / "log").open("w") as log:
                command = ["sh", "-c", self.script(run, pod)]
                return subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

        (directory := self.directory(run)).mkdir()
        (directory / "log").touch()
        self.write_files(run, pod)
        self.scheduler.queued[run.key] = launch
        await run_sync(self.scheduler.dispatch)
        return Waiting()

    async def update(self, run, pod):
        self.write_files(run, pod)

    def state(self, run):
        match self.scheduler.state(run.key):
            case "unknown":
                return Ended() if self.directory(run).exists() else Gone()
            case "queued":
                return Waiting()
            case "running":
                return Running()
            case "killed":
                return Ended(exit_code=137)
            case code:
                return Ended(exit_code=code)

    async def observe(self, runs):
        return {run.key: self.state(run) for run in runs}

    async def stop(self, run, grace):
        self.scheduler.queued.pop(run.key, None)
        self.scheduler.signal(run.key, signal.SIGTERM if grace else signal.SIGKILL)

    async def logs(self, run, options):
        with (self.directory(run) / "log").open("rb") as log:
            yield LogChunk(data=log.read())
            while options.follow and self.state(run) == Running():
                await anyio.sleep(0.1)
                yield LogChunk(data=log.read())


class KillsAtOnce(Sound):
    async def stop(self, run, grace):
        await super().stop(run, 0)


class OnlyKills(Sound):
    async def stop(self, run, grace):
        if not grace:
            await super().stop(run, 0)


class LeavesItQueued(Sound):
    async def stop(self, run, grace):
        self.scheduler.signal(run.key, signal.SIGKILL)


class PretendsToCancel(LeavesItQueued):
    async def stop(self, run, grace):
        await super().stop(run, grace)
        return Ended()


class BelievesTheExitCode(Sound):
    def state(self, run):
        killed = self.scheduler.state(run.key) == "killed"
        return Ended(exit_code=0) if killed else super().state(run)


class ForgetsWithIt(Sound):
    def state(self, run):
        return Gone() if self.scheduler.state(run.key) == "unknown" else super().state(run)


class TakesAnOutageForGone(Sound):
    def state(self, run):
        with suppress(ConnectionError):
            return super().state(run)
        return Gone()


class DropsVariables(Sound):
    def script(self, run, pod):
        return super().script(run, replace(pod, containers=[replace(pod.containers[0], env={})]))


class DropsMounts(Sound):
    def script(self, run, pod):
        return super().script(run, replace(pod, containers=[replace(pod.containers[0], mounts=[])]))


class SkipsInitContainers(Sound):
    def script(self, run, pod):
        return super().script(run, replace(pod, init_containers=[]))


class FollowsUntilSilence(Sound):
    async def logs(self, run, options):
        async for chunk in super().logs(run, options):
            yield chunk
            if options.follow and not chunk.data:
                return


class IgnoresUpdates(Sound):
    async def update(self, run, pod):
        pass


class RunsACommand(Sound):
    def state(self, run):
        subprocess.run(["true"], check=True)
        return super().state(run)


class Sleeps(Sound):
    def state(self, run):
        time.sleep(0.001)
        return super().state(run)


class Suite(Conformance):
    def __init__(self, provider, timeout):
        self.scheduler, self.timeout = Scheduler(), timeout
        self.provider = type("Fresh", (provider,), {"scheduler": self.scheduler})

    @contextmanager
    def hold_queue(self):
        self.scheduler.held = True
        yield
        self.scheduler.held = False
        self.scheduler.dispatch()

    @contextmanager
    def cut_off(self):
        self.scheduler.away = True
        yield
        self.scheduler.away = False

    def forget(self, run):
        until(lambda: self.scheduler.state(run.key) == 7, "the job's end")
        del self.scheduler.started[run.key]


def run(provider, word, directory, timeout):
    (name,) = (name for name in dir(Suite) if name.startswith("test_") and word in name)
    try:
        getattr(Suite(provider, timeout), name)(directory)
    except pytest.skip.Exception as reason:
        pytest.fail(f"it was skipped: {reason}")


MISTAKES = [
    (KillsAtOnce, "grace", "must have its grace period"),
    (OnlyKills, "grace", "must send SIGTERM"),
    (LeavesItQueued, "queued", "must be cancelled"),
    (PretendsToCancel, "queued", "must not start"),
    (BelievesTheExitCode, "killed", "must not have exit code 0"),
    (ForgetsWithIt, "forgotten", "Gone would lose its result"),
    (TakesAnOutageForGone, "outage", "must raise or leave the run out"),
    (DropsVariables, "variables", "must get its `env`"),
    (DropsMounts, "mounts", "must find the files"),
    (SkipsInitContainers, "init", "an init container that fails must end the run"),
    (FollowsUntilSilence, "follow", "must go on through a silence"),
    (IgnoresUpdates, "changed_files", "update must bring changed files"),
    (RunsACommand, "exit_code", "(?s)blocked the event loop.*subprocess.run"),
    (Sleeps, "exit_code", "(?s)blocked the event loop.*time.sleep"),
]


@pytest.mark.parametrize(("provider", "test", "words"), MISTAKES)
def test_a_mistake_is_named(provider, test, words, tmp_path):
    with pytest.raises(AssertionError, match=words):
        run(provider, test, tmp_path, timeout=2)


@pytest.mark.parametrize("test", sorted({test for _, test, _ in MISTAKES}))
def test_the_provider_passes_without_it(test, tmp_path):
    run(Sound, test, tmp_path, timeout=30)
