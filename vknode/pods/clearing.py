"""Ending every run of a cluster that is about to be thrown away."""

import anyio
import structlog

from vknode.backend import Backend
from vknode.contract.run import Run, node_prefix, parse_key
from vknode.contract.state import Ended, Gone
from vknode.errors import explain

log = structlog.get_logger()


async def clear(backend: Backend, timeout: float) -> None:
    """Kill and remove what the provider can discover. Failures are only logged."""
    ours = {node_prefix(backend.owner, name) for name in backend.spec.node_names}
    try:
        with anyio.fail_after(timeout):
            async with backend.running(), anyio.create_task_group() as tasks:
                for run in await backend.discover():
                    if (parts := parse_key(run.key)) and parts.node_prefix in ours:
                        tasks.start_soon(_clear, backend, run)
    except Exception as error:
        log.warning("workloads.left_behind", error=explain(error))


async def _clear(backend: Backend, run: Run) -> None:
    try:
        while not isinstance(await backend.stop(run, 0), Ended | Gone):
            if isinstance((await backend.observe({run.key: run})).get(run.key), Ended | Gone):
                await backend.stop(run, 0)
                break
            await anyio.sleep(0.1)
        await backend.remove(run)
    except Exception as error:
        log.warning("workloads.left_behind", key=run.key, error=explain(error))
