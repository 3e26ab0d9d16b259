"""Noticing, inside a job, that Slurm is about to end it.

A job that is stopped early gets its hooks, its order of stopping and its whole grace period. The
end can move: an administrator may extend the limit, and pre-emption brings the end forward. So
Slurm is asked again before the pod is stopped, and whenever it sends the job's warning signal.
"""

import math
import os
import signal
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from vknode.providers.slurm.site.commands import Commands
from vknode.providers.slurm.site.failures import Failure

WARNING = signal.SIGURG
"""sbatch is asked to send this signal. It does no harm to a job that is still in `setup`."""
_FIRST_LOOK = 15  # shorter jobs cost the controller no request
_RETRY = 60
_USUAL_KILL_WAIT = 30
_LEAST_KILL_WAIT = 5
_SLACK = 5
"""An early stop may give the pod so many seconds less than Slurm's own signal would."""


class Allocation(NamedTuple):
    """This is the time that Slurm gives the job, in seconds since 1970. `end` may be infinite."""

    start: float
    end: float
    is_preempted: bool


def notice(allocation: Allocation, grace: float) -> float:
    """Return how long before the end the pod is stopped. It keeps half of its time in any case."""
    return min(grace + 1, (allocation.end - allocation.start) / 2)


def is_worth_stopping(allocation: Allocation, grace: float, now: float) -> bool:
    """Say whether an early stop gives the pod about as much time as Slurm's own signal would.

    If it does not, the pod would only get a second signal in the middle of its last work.
    """
    time_left = allocation.end - now
    time_after_slurms_signal = min(notice(allocation, grace), _USUAL_KILL_WAIT)
    return time_left >= time_after_slurms_signal - _SLACK


async def wait_for_the_end(grace: float, warnings: AsyncIterator[object]) -> str:
    """Return when the pod must stop, with the state in which Slurm would end the job."""
    pause: float = _FIRST_LOOK
    while True:
        with anyio.move_on_after(pause):
            await anext(warnings)
        allocation = await run_sync(_allocation, abandon_on_cancel=True)
        if not allocation:
            pause = _RETRY
            continue
        pause = allocation.end - notice(allocation, grace) - time.time()
        if pause > 0:
            continue
        if is_worth_stopping(allocation, grace, time.time()):
            return "PREEMPTED" if allocation.is_preempted else "TIMEOUT"
        pause = _RETRY


def kill_wait() -> float:
    """Return the seconds from the SIGTERM that has just come to Slurm's SIGKILL. This blocks.

    No kill follows a signal that leaves the job running, as that of `scancel --signal` does.
    """
    try:
        if _shown("State") == ["RUNNING"]:
            return math.inf
        setting = Commands().settings()["KillWait"]  # such as "30 sec"
        return max(int(setting.split()[0]), _LEAST_KILL_WAIT)
    except (Failure, KeyError, ValueError):
        return math.inf


def _allocation() -> Allocation | None:
    """Ask Slurm for the job's times, and return None if it does not say. This blocks."""
    try:
        start, end, preempted_at = _shown("StartTime,EndTime,PreemptTime")
        # Slurm shows a word for a time that is not set.
        end_time = int(end) if end.isdigit() else math.inf
        return Allocation(int(start), end_time, is_preempted=preempted_at.isdigit())
    except (Failure, ValueError):
        return None


def _shown(fields: str) -> list[str]:
    """Return the values that squeue shows for these fields of this job."""
    job = f"--jobs={os.environ['SLURM_JOB_ID']}"
    row = Commands().run("squeue", "--noheader", "--states=all", job, f"--Format={fields}")
    return row.split()
