"""Bare aiohttp, for the floor and for the harness alike."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp

from tests.support.api import port_of, tls_of

WIDTH = 16


@asynccontextmanager
async def session(kubeconfig):
    connector = aiohttp.TCPConnector(ssl=tls_of(kubeconfig), limit=0)
    base, timeout = f"https://127.0.0.1:{port_of(kubeconfig)}", aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(base, connector=connector, timeout=timeout) as client:
        yield client


async def send(client, method, path, body=None):
    kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    data = json.dumps(body) if body else None
    async with client.request(method, path, data=data, headers={"Content-Type": kind}) as response:
        answer = await response.read()
    assert response.status < 300, answer
    return json.loads(answer)


async def watch(client, path, version):
    while True:  # the server drops a watcher that falls behind
        async with client.get(f"{path}?watch=1&resourceVersion={version}") as response:
            async for line in response.content:
                event = json.loads(line)
                version = event["object"]["metadata"]["resourceVersion"]
                yield event["type"], event["object"]


async def for_all(items, action):
    """With WIDTH at a time."""
    remaining = iter(items)

    async def work():
        for item in remaining:
            await action(item)

    await asyncio.gather(*(work() for _ in range(WIDTH)))
