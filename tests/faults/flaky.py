"""The batch provider, slow or failing as a file says."""

import random

import anyio

from tests.support.batch import Batch


class Flaky(Batch):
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
