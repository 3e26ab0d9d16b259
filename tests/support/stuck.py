"""Providers whose ping gets stuck, each in its own way. Loaded as `module:Class`."""

import asyncio
import time

import anyio

import vknode


class _Stuck(vknode.MockProvider):
    async def ping(self):
        self.context.log.info("ping.entered")
        await self.hang()


class InAnyioThread(_Stuck):
    async def hang(self):
        await anyio.to_thread.run_sync(time.sleep, 600)


class InAsyncioThread(_Stuck):
    async def hang(self):
        await asyncio.to_thread(time.sleep, 600)


class OnTheLoop(_Stuck):
    async def hang(self):
        time.sleep(600)  # noqa: ASYNC251
