from itertools import pairwise

import anyio
import pytest

from vknode import FatalError
from vknode.concurrency.supervise import supervise


async def test_a_crashed_task_restarts_with_capped_back_off_and_others_go_on(logs):
    starts, others = [], []

    async def crashing():
        starts.append(anyio.current_time())
        raise RuntimeError("boom")

    async def steady():
        others.append(anyio.current_time())
        await anyio.sleep_forever()

    with anyio.move_on_after(100):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "crashing", crashing)
            tasks.start_soon(supervise, "steady", steady)

    gaps = [later - earlier for earlier, later in pairwise(starts)]
    assert gaps[0] <= 0.2
    assert gaps[:6] == sorted(gaps[:6])
    assert 8 <= gaps[-1] <= 10
    assert others == [0]
    assert "boom" in logs.named("task.crashed")[0]["exception"]


async def test_a_fatal_error_gets_out_even_from_a_nested_task_group():
    async def fatal():
        raise FatalError("no")

    async def nested():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fatal)

    with pytest.RaisesGroup(FatalError), anyio.fail_after(60):
        await supervise("nested", nested)
