"""A Provider for a job service behind an HTTP API.

vknode dev --provider farm:Farm --provider-config farm.yaml

    PUT    /jobs/NAME        create a job, or answer 429 if the queue is full
    GET    /jobs             list all jobs. A new one may take some seconds to show
    POST   /jobs/NAME/stop   send SIGTERM, and SIGKILL after `grace` seconds
    DELETE /jobs/NAME        forget a job
    GET    /pool             say what the machines have in all
"""

from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

import aiohttp
import anyio
from pydantic import HttpUrl

from vknode import (
    Ended,
    Gone,
    Guards,
    NodeDescription,
    PermanentError,
    Provider,
    RetryLater,
    Run,
    Running,
    Waiting,
)


class FarmConfig(Guards):
    url: HttpUrl
    token_file: Path


class Farm(Provider):
    Config = FarmConfig
    single_node = True
    survives_outage = True  # jobs run on while the API is down
    poll_interval = 1
    settling_time = 60  # well above the longest lag of the list

    @asynccontextmanager
    async def lifespan(self):
        config = self.context.config
        token = await anyio.Path(config.token_file).read_text(encoding="utf-8-sig")
        headers = {"Authorization": f"Bearer {token.strip()}"}
        base = str(config.url).removesuffix("/") + "/"
        async with aiohttp.ClientSession(base, headers=headers) as self.session:
            yield

    async def ping(self):
        await self.get("pool")

    async def describe_node(self, name):
        pool = await self.get("pool")
        return NodeDescription(capacity={"cpu": pool["cpus"], "memory": f"{pool['gib']}Gi"})

    def refusal(self, manifest):
        if len(manifest["spec"]["containers"]) > 1:
            return "a job has only one container"
        return None

    async def start(self, run, pod):
        main = pod.containers[0]
        job = {"image": main.image, "command": main.command, "args": main.args, "env": main.env}
        async with self.session.put(f"jobs/{run.key}", json=job) as response:
            if response.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise RetryLater("the farm's queue is full")
            if response.status == HTTPStatus.BAD_REQUEST:
                raise PermanentError(await response.text())
            response.raise_for_status()  # the job may exist, so vknode will look for it
            return state_of(await response.json())

    async def observe(self, runs):
        jobs = await self.get("jobs")
        return {run.key: state_of(jobs.get(run.key)) for run in runs}

    async def stop(self, run, grace):
        await self.change("POST", f"jobs/{run.key}/stop", {"grace": grace})

    async def remove(self, run):
        await self.change("DELETE", f"jobs/{run.key}")

    async def discover(self):
        return [Run(key=name) for name in await self.get("jobs")]

    async def get(self, path):
        async with self.session.get(path, raise_for_status=True) as response:
            return await response.json()

    async def change(self, method, path, body=None):
        async with self.session.request(method, path, json=body) as response:
            if response.status != HTTPStatus.NOT_FOUND:  # the job may never have existed
                response.raise_for_status()


def state_of(job):
    if job is None:
        return Gone()
    if job["state"] == "running":
        return Running()
    if job["state"] == "ended":
        return Ended(exit_code=job["exit_code"])
    return Waiting(reason="Queued")  # a state that we do not know must not count as an end
