"""Weighing what Slurm and the runner say about a job, to give one state. This does no I/O.

The runner knows the containers, and Slurm knows how the job ended. Exit codes cannot tell that: a
container that Slurm stops may well exit 0. So a pod has ended only when its job has, and Slurm's
verdict on the job counts for more than the runner's.
"""

from dataclasses import replace
from typing import NamedTuple

from vknode import Ended, Gone, Running, State, Waiting
from vknode.contract.state import Present, Suspended
from vknode.providers.slurm.formats.calls import PolledJob
from vknode.providers.slurm.formats.state_file import RunnerReport


class _JobFailure(NamedTuple):
    """This is why a job has failed, as the pod's reason and as words for its message."""

    reason: str
    words: str


_FAILURES = {
    "BOOT_FAIL": _JobFailure("NodeFailure", "its node failed to boot"),
    "CANCELLED": _JobFailure("Cancelled", "it was cancelled outside Kubernetes"),
    "DEADLINE": _JobFailure("TimeLimit", "it could not end before its deadline"),
    "NODE_FAIL": _JobFailure("NodeFailure", "its node failed"),
    "OUT_OF_MEMORY": _JobFailure("OutOfMemory", "it ran out of memory"),
    "PREEMPTED": _JobFailure("Preempted", "it was pre-empted"),
    "TIMEOUT": _JobFailure("TimeLimit", "it reached its time limit"),
}
_QUEUED = "Queued"
_ENDS_OF_A_STOPPED_JOB = ("", "CANCELLED", "COMPLETED", "FAILED")
"""The agent's own request to stop explains these states of Slurm, so they are no failures."""


def queued(job_id: str, reason: str = "") -> Waiting:
    """Return the state of a job that is pending, with Slurm's reason if it gives one."""
    message = f"Slurm job {job_id} is pending"
    if reason not in ("", "None"):
        message += f": {reason}"
    return Waiting(handle=job_id, reason=_QUEUED, message=message)


def is_under_way(state: State | None) -> bool:
    """Say whether a job in this state has a runner that can answer."""
    if isinstance(state, Waiting):
        return state.reason != _QUEUED
    return isinstance(state, Running) and not isinstance(state, Suspended)


def state_of(job: PolledJob) -> State | None:
    """Return the state of a job's pod, or None if the job must be looked for once more."""
    if not job["id"]:
        if job["state"]:
            return None
        return Gone(message="no job was submitted")
    report = RunnerReport(job["runner"])
    reported = report.state(job["id"])
    if not job["live"]:
        return _ended(job, report, reported)
    if isinstance(reported, Ended):  # Slurm has yet to say its last word
        return Running(
            handle=job["id"], addresses=reported.addresses, containers=reported.containers
        )
    if job["state"] == "PENDING":
        return queued(job["id"], job["reason"])
    if isinstance(reported, Running) and job["state"] in ("SUSPENDED", "STOPPED"):
        return _suspended(reported)
    return reported or Waiting(handle=job["id"])


def _suspended(reported: Running) -> Suspended:
    """Mark the containers as unready, since a frozen runner cannot do that itself."""
    containers = dict(reported.containers)
    for name, state in reported.containers.items():
        if isinstance(state, Running):
            containers[name] = replace(state, ready=False)
    return Suspended(
        handle=reported.handle,
        addresses=reported.addresses,
        containers=containers,
        message=f"Slurm job {reported.handle} is suspended",
    )


def _ended(job: PolledJob, report: RunnerReport, reported: Present | None) -> Ended:
    """Return the end of a job that Slurm no longer runs, with all that its runner got to report."""
    if isinstance(reported, Ended):
        ended = reported
    elif reported:
        ended = Ended(handle=job["id"], containers=reported.containers)
    else:
        ended = Ended(handle=job["id"], containers={})
    failure = _failure_of(job, report, reported)
    if not failure:
        return ended
    return replace(
        ended,
        failure=failure.reason,
        message=f"Slurm job {job['id']}: {failure.words}",
        preempted=failure.reason == "Preempted",
    )


def _failure_of(
    job: PolledJob, report: RunnerReport, reported: Present | None
) -> _JobFailure | None:
    """Say why an ended job has failed, or return None if its containers' exit codes decide."""
    if job["stopped"] and job["state"] in _ENDS_OF_A_STOPPED_JOB:
        return None
    if "exceeded memory limit" in job["output"]:  # where Slurm polls, instead of using cgroups
        return _FAILURES["OUT_OF_MEMORY"]
    if job["state"] in _FAILURES:
        return _FAILURES[job["state"]]
    if reported and report.forestalled in _FAILURES:
        return _FAILURES[report.forestalled]
    if reported and report.was_interrupted:
        return _JobFailure("Interrupted", "it was told to stop outside Kubernetes")
    if isinstance(reported, Ended):
        return None
    if job["state"]:
        return _JobFailure("RunnerFailed", f"its runner ended early: {job['output'].strip()}")
    return _JobFailure("JobLost", "it ended with no result, and Slurm has forgotten why")
