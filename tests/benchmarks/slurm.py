"""Workloads on a real Slurm, which needs root. The floor is a plain loop of sbatch."""

import asyncio
import json
import re
import time
from contextlib import asynccontextmanager

from tests.benchmarks.arena import arena
from tests.benchmarks.load import running
from tests.support.slurm import Slurm

JOBS, QUEUED = 200, 1000
POLL_INTERVAL = 10


@asynccontextmanager
async def _agent(slurm, **config):
    config |= {"runtime": "none", "pollInterval": POLL_INTERVAL}
    file = slurm.directory / "provider.json"
    file.write_text(json.dumps(slurm.config(slurm.directory / "work", ssh=True) | config))
    flags = ["--provider=slurm", f"--provider-config={file}"]
    async with arena("vknode", 1, flags=flags) as ring:
        yield ring


async def _until(condition, timeout=900):
    async with asyncio.timeout(timeout):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.5)


async def slurm_jobs(contestant):
    """From the first submission until the user can see that the last job has succeeded."""
    with Slurm(min_job_age=3600) as slurm:
        if contestant == "floor":
            began = time.monotonic()
            for _ in range(JOBS):
                slurm("sbatch", "--wrap=sleep 5")
            await _until(
                lambda: asyncio.to_thread(lambda: len(slurm.jobs(states="COMPLETED")) == JOBS)
            )
            return {f"{JOBS} Slurm jobs of 5 s, s": time.monotonic() - began}
        async with _agent(slurm) as ring:
            began = time.monotonic()
            await ring.load.run_to_success(JOBS, running("sleep", "5"))
            return {f"{JOBS} Slurm jobs of 5 s, s": time.monotonic() - began}


async def slurm_queue(contestant):
    """By the controller's own count of requests. Each squeue or sinfo makes two."""

    def requests():
        counts = re.findall(r"(REQUEST_\w+) +\( *\d+\) count:(\d+)", slurm("sdiag"))
        return sum(int(count) for name, count in counts if name != "REQUEST_STATS_INFO")

    with Slurm() as slurm:
        async with _agent(slurm, options={"hold": None}) as ring:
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
