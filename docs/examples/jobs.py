"""A Provider that runs each pod as a background job of this machine.

vknode dev --provider jobs:Jobs
"""

import fcntl
import os
import signal
from contextlib import suppress

import anyio

from vknode import Ended, Gone, Guards, LogChunk, Provider, Run, Running

# The subshell outlives the agent, and `$$` in it is its process group.
JOB = 'echo $$ > group; ("$@"; echo $? > new; mv new code) &'


class Jobs(Provider):
    Config = Guards
    poll_interval = 1

    def refusal(self, manifest):
        if [bool(spec.get("command")) for spec in manifest["spec"]["containers"]] != [True]:
            return "it must have one container, with a command"
        return None

    async def start(self, run, pod):
        main, directory = pod.containers[0], self.context.state_dir / run.key
        directory.mkdir()
        with (directory / "log").open("wb") as log:
            fcntl.flock(log, fcntl.LOCK_EX)  # the job inherits the lock, and holds it for life
            await anyio.run_process(
                ["sh", "-c", JOB, "sh", *main.command, *main.args],
                cwd=directory,
                env={"PATH": os.defpath, **main.env},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return Running()

    async def observe(self, runs):
        return {run.key: self.state(self.context.state_dir / run.key) for run in runs}

    async def stop(self, run, grace):
        directory = self.context.state_dir / run.key
        if isinstance(self.state(directory), Running):
            with suppress(ProcessLookupError):
                group = int((directory / "group").read_text())
                os.killpg(group, signal.SIGTERM if grace else signal.SIGKILL)

    async def remove(self, run):
        await self.context.remove_tree(self.context.state_dir / run.key)

    async def discover(self):
        return [Run(key=directory.name) for directory in self.context.state_dir.iterdir()]

    async def logs(self, run, options):
        async with await anyio.open_file(self.context.state_dir / run.key / "log", "rb") as log:
            async for line in log:
                yield LogChunk(data=line)

    def state(self, directory):
        try:
            with (directory / "log").open() as log:
                fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Running()
        except FileNotFoundError:
            return Gone()
        code = directory / "code"
        return Ended(exit_code=int(code.read_text()) if code.exists() else None)
