"""Ending every run of a cluster that is about to be thrown away."""

import anyio
import structlog

from vknode.contract.run import Run, node_prefix, parse_key
from vknode.contract.state import Ended, Gone
from vknode.errors import explain
from vknode.provider_client import ProviderClient

log = structlog.get_logger()


async def clear(provider: ProviderClient, timeout: float) -> None:
    """Kill and remove what the provider can discover. Failures are only logged."""
    ours = {node_prefix(provider.owner, name) for name in provider.spec.node_names}
    try:
        with anyio.fail_after(timeout):
            async with provider.running(), anyio.create_task_group() as tasks:
                for run in await provider.discover():
                    if (parts := parse_key(run.key)) and parts.node_prefix in ours:
                        tasks.start_soon(_clear, provider, run)
    except Exception as error:
        log.warning("workloads.left_behind", error=explain(error))


async def _clear(provider: ProviderClient, run: Run) -> None:
    try:
        while not isinstance(await provider.stop(run, 0), Ended | Gone):
            if isinstance((await provider.observe({run.key: run})).get(run.key), Ended | Gone):
                await provider.stop(run, 0)
                break
            await anyio.sleep(0.1)
        await provider.remove(run)
    except Exception as error:
        log.warning("workloads.left_behind", key=run.key, error=explain(error))
