"""What the sandbox of `process` adds to a pod's start."""

import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.benchmarks.arena import arena
from tests.benchmarks.load import running
from tests.support.tools import tool_dir

_PAIRS = 30
_PAUSE = 0.2


def process_flags(directory, isolation):
    config = {"isolation": isolation, "bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
    (directory / f"{isolation}.json").write_text(json.dumps(config))
    return ["--provider=process", f"--provider-config={directory / f'{isolation}.json'}"]


async def sandbox(contestant):
    """Two agents on one control plane take turns, so that any noise falls on both."""
    with TemporaryDirectory() as directory:
        async with (
            arena(contestant, 1, flags=process_flags(Path(directory), "sandbox")) as ring,
            ring.rival("plain", process_flags(Path(directory), "none")) as rival,
        ):
            loads = {"sandbox": ring.load, "none": rival.load}
            delays = {name: [] for name in loads}
            try:
                for _ in range(_PAIRS):
                    for name, load in loads.items():
                        delays[name].append(await _start_one(load))
            finally:
                await ring.load.delete_pods()
    medians = {name: statistics.median(values) for name, values in delays.items()}
    figures = {f"isolation {name}: one pod to Ready, median ms": medians[name] for name in medians}
    return figures | {"ratio, with a target of 1.3": medians["sandbox"] / medians["none"]}


async def _start_one(load):
    bound, ready = await load.run_pods(1, running("sleep", "600"), pause=_PAUSE)
    ((name, at),) = ready.items()
    return 1000 * (at - bound[name])
