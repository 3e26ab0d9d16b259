from collections import Counter
from types import SimpleNamespace

import anyio
from aiohttp import web

from vknode.kubelet_api.auth import Authorizer


async def test_a_flood_of_tokens_is_turned_away_and_holds_up_no_known_caller():
    class SlowServer:
        async def create(self, path, body):
            await anyio.sleep(1)
            return {"status": {"authenticated": "good" in str(body), "user": {"username": "u"}}}

    async def call(token):
        headers = {"Authorization": f"Bearer {token}"}
        try:
            await authorizer.authenticate(SimpleNamespace(headers=headers, get_extra_info={}.get))
            codes[200] += 1
        except web.HTTPException as refusal:
            codes[refusal.status] += 1

    authorizer, codes = Authorizer(SlowServer(), nodes=1), Counter()
    await call("good")
    async with anyio.create_task_group() as tasks:
        for number in range(100):
            tasks.start_soon(call, number)
        await anyio.sleep(0.5)
        await call("good")
        assert anyio.current_time() == 1.5
    assert codes == {200: 2, 401: 68, 429: 32}
