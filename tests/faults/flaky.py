"""The batch provider, in whatever mood a file says."""

import random

import anyio

from tests.support.batch import Batch


class Flaky(Batch):
    async def _mood(self):
        mood = (self.context.config.folder / "mood").read_text()
        if mood == "slow":
            await anyio.sleep(random.uniform(0, 1.5 * self.call_timeout))
        elif mood == "failing" and random.random() < 0.5:
            raise OSError("the scheduler is having a bad day")

    async def ping(self):
        await self._mood()

    async def start(self, run, pod):
        await self._mood()
        state = await super().start(run, pod)
        await self._mood()
        return state

    async def observe(self, runs):
        await self._mood()
        return await super().observe(runs)

    async def stop(self, run, grace):
        await self._mood()
        await super().stop(run, grace)
        await self._mood()
