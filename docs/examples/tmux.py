"""A ContainerRuntime that runs each container in a tmux session.

vknode dev --provider tmux:Tmux
tmux -L vknode attach
"""

import os
import re
import shlex
import signal

import anyio

from vknode import ContainerRuntime, Ended, Gone, Guards, LogChunk, Run, Running

KEEP = "set -g exit-empty off ; set -g remain-on-exit on ; set -gq remain-on-exit-format '' ;"


async def tmux(*arguments):
    """What it prints, which is nothing for a session that does not exist."""
    command = ["tmux", "-L", "vknode", "-f", os.devnull, *arguments]
    done = await anyio.run_process(command, check=False)
    if done.returncode and not re.search(b"can't find|no (server|current)|No such", done.stderr):
        raise RuntimeError(done.stderr.decode())
    return done.stdout.decode()


async def sessions():
    """By name: the PID if it runs, and the exit code if it is known."""
    text = await tmux("list-panes", "-aF", "#S,#{?pane_dead,,#{pane_pid}},#{pane_dead_status}")
    return {name: (pid, code) for name, pid, code in (line.split(",") for line in text.split())}


class Tmux(ContainerRuntime):
    Config = Guards
    poll_interval = 1

    def refusal(self, manifest):
        containers = manifest["spec"].get("initContainers", []) + manifest["spec"]["containers"]
        if not all(spec.get("command") for spec in containers):
            return "each container needs a command"
        return None

    async def start(self, run, pod):
        if run.key not in await sessions():
            container, script = pod.container(run.container), self.context.state_dir / run.key
            variables = [f"{name}={value}" for name, value in container.env.items()]
            words = ["exec", "env", "-i", "--", *variables, *container.command, *container.args]
            script.write_text(shlex.join(words))  # tmux would take a `;` for its own
            await tmux(*shlex.split(KEEP), "new-session", "-d", "-s", run.key, "sh", script)
        return (await self.observe([run]))[run.key]

    async def observe(self, runs):
        states = {
            name: Running() if pid else Ended(exit_code=int(code) if code else None)
            for name, (pid, code) in (await sessions()).items()
        }
        return {run.key: states.get(run.key, Gone()) for run in runs}

    async def stop(self, run, grace):
        if pid := (await sessions()).get(run.key, [""])[0]:
            os.kill(int(pid), signal.SIGTERM if grace else signal.SIGKILL)

    async def remove(self, run):
        await tmux("kill-session", "-t", f"={run.key}")
        (self.context.state_dir / run.key).unlink(missing_ok=True)

    async def discover(self):
        return [Run(key=name) for name in await sessions()]

    async def logs(self, run, options):
        screen = await tmux("capture-pane", "-pJ", "-S-", "-t", f"={run.key}:")
        yield LogChunk(data=screen.rstrip().encode() + b"\n")
