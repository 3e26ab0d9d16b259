"""Workloads on a real Slurm, which needs root. The floor is a plain loop of sbatch."""

import asyncio
import json
import re
import statistics
import time
from contextlib import asynccontextmanager

from tests.benchmarks.arena import arena
from tests.benchmarks.load import running
from tests.support.agents import http_get
from tests.support.slurm import SYSTEM_PYTHON, Slurm
from vknode.dev.control_plane.ports import reserve_port

JOBS, QUEUED = 200, 1000
POLL_INTERVAL = 10
REQUESTS = 20


@asynccontextmanager
async def _agent(slurm, contestant, **config):
    config |= {"runtime": "none", "pollInterval": POLL_INTERVAL}
    file = slurm.directory / "provider.json"
    file.write_text(json.dumps(slurm.config(slurm.directory / "work", ssh=True) | config))
    flags = ["--provider=slurm", f"--provider-config={file}"]
    async with arena(contestant, 1, flags=flags) as ring:
        yield ring


async def _until(condition, timeout=900):
    async with asyncio.timeout(timeout):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.5)


async def slurm_jobs(contestant):
    """From the first submission until the user can see that the last job has succeeded."""
    with Slurm(min_job_age=3600, confined=True) as slurm:
        if contestant == "floor":
            began = time.monotonic()
            for _ in range(JOBS):
                slurm("sbatch", "--wrap=sleep 5")
            await _until(
                lambda: asyncio.to_thread(lambda: len(slurm.jobs(states="COMPLETED")) == JOBS)
            )
            return {f"{JOBS} Slurm jobs of 5 s, s": time.monotonic() - began}
        async with _agent(slurm, contestant) as ring:
            began = time.monotonic()
            await ring.load.run_to_success(JOBS, running("sleep", "5"))
            return {f"{JOBS} Slurm jobs of 5 s, s": time.monotonic() - began}


async def slurm_forward(contestant):
    """Each request is a new connection through one `kubectl port-forward`, which stays open."""
    port = reserve_port()
    spec = running(SYSTEM_PYTHON, "-m", "http.server", "--bind=127.0.0.1", str(port))
    probe = {"tcpSocket": {"host": "127.0.0.1", "port": port}, "periodSeconds": 1}
    spec["containers"][0]["readinessProbe"] = probe
    with Slurm(confined=True) as slurm:
        async with _agent(slurm, contestant) as ring:
            _, (pod,) = await ring.load.run_pods(1, spec)
            command = ring.kubectl("port-forward", pod, f":{port}")
            kubectl = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
            try:
                local = int(re.search(rb":(\d+) ", await kubectl.stdout.readline())[1])
                delays = [await _request(local) for _ in range(1 + REQUESTS)]
            finally:
                kubectl.kill()
                await kubectl.wait()
    return {
        "the first request through a port-forward, ms": delays[0],
        "each later one, median ms": statistics.median(delays[1:]),
    }


async def _request(port):
    began = time.monotonic()
    status, _ = await asyncio.to_thread(http_get, port, "/")
    assert status == 200
    return 1000 * (time.monotonic() - began)


async def slurm_queue(contestant):
    """By the controller's own count of requests. Each squeue or sinfo makes two."""

    def requests():
        counts = re.findall(r"(REQUEST_\w+) +\( *\d+\) count:(\d+)", slurm("sdiag"))
        return sum(int(count) for name, count in counts if name != "REQUEST_STATS_INFO")

    with Slurm(confined=True) as slurm:
        async with _agent(slurm, contestant, options={"hold": None}) as ring:
            began = time.monotonic()
            await ring.load.create_pods(QUEUED, running("true"))
            await _until(lambda: asyncio.to_thread(lambda: len(slurm.jobs()) == QUEUED))
            submitted = time.monotonic() - began
            await asyncio.sleep(2 * POLL_INTERVAL)
            before, cpu = requests(), ring.cpu()
            await asyncio.sleep(12 * POLL_INTERVAL)
            return {
                f"{QUEUED} pods submitted to Slurm, s": submitted,
                "Slurm's requests per poll interval": (requests() - before) / 12,
                "the agent's CPU meanwhile, %": 100 * (ring.cpu() - cpu) / 12 / POLL_INTERVAL,
            }
