"""Costs that must not grow faster than their cause: rules, Services, pods on one node, and logs."""

import asyncio
import json
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

from tests.benchmarks.arena import arena
from tests.benchmarks.load import running
from tests.benchmarks.sandbox import process_flags

_PODS = 200
_FOLLOWERS = 100
_FOLLOWED_FOR = 10
_LOG_SIZE = 45 * 2**20
_WRITES_LOG = """
import os, sys, time
line = b"x" * 99 + b"\\n"
lines_per_write = int(sys.argv[1])
for _ in range({size} // len(line) // lines_per_write):
    os.write(1, line * lines_per_write)
    time.sleep(0.00001)
os.write(1, b"the end\\n")
"""


async def growth(contestant):
    """Each figure is the agent's CPU time for a burst of pods."""
    figures = {}
    for count in (100, 1000):
        rules = [{"selector": f"app=app-{number}", "crashes": 1} for number in range(count)]
        async with _mock(contestant, {"rules": rules}) as ring:
            figures[f"{_PODS} pods under {count} rules, CPU s"] = await _cpu_for(ring, _PODS)
        async with _mock(contestant, {}) as ring:
            await ring.load.create_services(count)
            figures[f"{_PODS} pods beside {count} Services, CPU s"] = await _cpu_for(ring, _PODS)
        async with _mock(contestant, {"strict": True}) as ring:
            figures[f"{count} pods on one strict node, CPU s"] = await _cpu_for(ring, count)
    return figures


@asynccontextmanager
async def _mock(contestant, config):
    with NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(config), file=file, flush=True)
        async with arena(contestant, 1, flags=[f"--provider-config={file.name}"]) as ring:
            yield ring


async def _cpu_for(ring, pods):
    before = ring.cpu()
    assert await ring.load.burst(pods)
    return ring.cpu() - before


async def logs(contestant):
    """The agent's CPU time for logs on `process`."""
    with TemporaryDirectory() as directory:
        async with arena(contestant, 1, flags=process_flags(Path(directory), "none")) as ring:
            try:
                return await _followers(ring) | await _tail(ring, 1) | await _tail(ring, 500)
            finally:
                await ring.load.delete_pods()


async def _followers(ring):
    _, (pod,) = await ring.load.run_pods(1, running("sh", "-c", "echo hello; sleep 600"))
    with ExitStack() as stack:
        for _ in range(_FOLLOWERS):
            follower = await asyncio.to_thread(_follow, ring.kubectl("logs", "--follow", pod))
            stack.callback(follower.wait)
            stack.callback(follower.kill)
        before = ring.cpu()
        await asyncio.sleep(_FOLLOWED_FOR)
        share = (ring.cpu() - before) / _FOLLOWED_FOR
    return {f"{_FOLLOWERS} followers of a silent log, % of a core": 100 * share}


def _follow(command):
    follower = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert follower.stdout.readline() == b"hello\n"
    return follower


async def _tail(ring, lines_per_write):
    script = _WRITES_LOG.format(size=_LOG_SIZE)
    spec = running(sys.executable, "-c", script, str(lines_per_write))
    (pod,), _ = await ring.load.run_pods(1, spec)
    wait = ring.kubectl("wait", "pod", pod, "--for=jsonpath={.status.phase}=Succeeded")
    await asyncio.to_thread(subprocess.check_output, [*wait, "--timeout=5m"])
    before = ring.cpu()
    command = ring.kubectl("logs", "--tail=1", "--timestamps", pod)
    assert (await asyncio.to_thread(subprocess.check_output, command)).endswith(b"Z the end\n")
    name = f"--tail=1 --timestamps on 45 MiB, written {lines_per_write} lines at a time, CPU s"
    return {name: ring.cpu() - before}
