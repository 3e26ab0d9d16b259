"""A provider for a batch scheduler, which is played by a directory of job files.

It can only be polled, names jobs itself, forgets finished ones, and may time out on a submit that
has succeeded. Its jobs outlive an agent that is killed, which those of `tests.support.back_end`
cannot.
"""

import asyncio
import json
import os
import random
import signal
import uuid
from contextlib import suppress
from pathlib import Path

import anyio
from pydantic import BaseModel

from vknode import Ended, Gone, Provider, Run, Running


class Scheduler:
    def __init__(self, directory):
        self._directory = Path(directory)
        self._directory.mkdir(exist_ok=True)

    def submit(self, name):
        job = uuid.uuid4().hex[:6]
        self._write(f"{job}.job", {"name": name})
        with (self._directory / "history").open("a") as history:
            print(name, file=history)
        return job

    def jobs(self):
        jobs = {}
        for path in self._directory.glob("*.job"):
            with suppress(FileNotFoundError):  # it has just been forgotten, or has no end yet
                jobs[path.stem] = json.loads(path.read_text())
                jobs[path.stem] |= json.loads(path.with_suffix(".end").read_text())
        return jobs

    def finish(self, job, code):
        """The code has a file of its own, or a job that is forgotten meanwhile would come back."""
        self._write(f"{job}.end", {"code": code})

    def forget(self, job):
        (self._directory / f"{job}.job").unlink(missing_ok=True)

    def history(self):
        path = self._directory / "history"
        return path.read_text().split() if path.exists() else []

    def _write(self, name, content):
        (self._directory / f"{name}.new").write_text(json.dumps(content))
        (self._directory / f"{name}.new").replace(self._directory / name)


class Batch(Provider):
    class Config(BaseModel):
        directory: Path
        fault: str = ""

    poll_interval = 0.1
    settling_time = 0.5
    call_timeout = 1

    def __init__(self, context):
        super().__init__(context)
        self._scheduler = Scheduler(context.config.directory)

    async def start(self, run, pod):
        self._crash_at("before submit")
        job = self._scheduler.submit(run.key)
        self._crash_at("after submit")
        if self.context.config.fault == "submit hangs":
            await anyio.sleep_forever()
        asyncio.get_running_loop().call_soon(self._crash_at, "after return")
        return Running(handle=job)

    async def observe(self, runs):
        self._crash_at("at the first poll")
        states = {run.key: Gone() for run in runs}
        for job, facts in self._scheduler.jobs().items():
            ended = "code" in facts and Ended(exit_code=facts["code"], handle=job)
            states[facts["name"]] = ended or Running(handle=job)
        return states

    async def stop(self, run, grace):
        for job, facts in self._scheduler.jobs().items():
            if job == run.handle or facts["name"] == run.key:
                self._scheduler.forget(job)

    async def discover(self):
        return [Run(key=facts["name"], handle=job) for job, facts in self._scheduler.jobs().items()]

    def _crash_at(self, step):
        if self.context.config.fault == step:
            os.kill(os.getpid(), signal.SIGKILL)


class FlakyBatch(Batch):
    """This is slow or failing at random, while the file `mode` in its directory says so."""

    async def _inject_fault(self):
        mode = (self.context.config.directory / "mode").read_text()
        if mode == "slow":
            await anyio.sleep(random.uniform(0, 1.5 * self.call_timeout))
        elif mode == "failing" and random.random() < 0.5:
            raise OSError("the scheduler is having a bad day")

    async def ping(self):
        await self._inject_fault()

    async def start(self, run, pod):
        await self._inject_fault()
        state = await super().start(run, pod)
        await self._inject_fault()
        return state

    async def observe(self, runs):
        await self._inject_fault()
        return await super().observe(runs)

    async def stop(self, run, grace):
        await self._inject_fault()
        await super().stop(run, grace)
        await self._inject_fault()
