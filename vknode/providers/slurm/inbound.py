"""What Slurm and the runner say about a job, as one state. No I/O.

The runner knows the containers, and Slurm knows how the job ended. Exit codes cannot tell that: a
container that Slurm stops may well exit 0.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from vknode import Ended, Gone, Running, State, Waiting

_FAILURES = {
    "BOOT_FAIL": ("NodeFailure", "its node failed to boot"),
    "CANCELLED": ("Cancelled", "it was cancelled outside Kubernetes"),
    "DEADLINE": ("TimeLimit", "it could not end before its deadline"),
    "NODE_FAIL": ("NodeFailure", "its node failed"),
    "OUT_OF_MEMORY": ("OutOfMemory", "it ran out of memory"),
    "PREEMPTED": ("Preempted", "it was pre-empted"),
    "TIMEOUT": ("TimeLimit", "it reached its time limit"),
}
_KINDS: dict[str, type[Waiting | Running | Ended]] = {
    kind.__name__: kind for kind in (Waiting, Running, Ended)
}


def queued(job_id: str, reason: str = "") -> Waiting:
    why = f": {reason}" if reason not in ("", "None") else ""
    return Waiting(handle=job_id, reason="Queued", message=f"Slurm job {job_id} is pending{why}")


def state_of(job: Mapping[str, Any]) -> State | None:
    """None if the job has yet to be looked for once more."""
    if not job["id"]:
        return None if job["state"] else Gone(message="no job was submitted")
    report = _report(job)
    if not job["live"]:
        return _ended(job, report)
    if isinstance(report, Ended):  # Slurm has the last word
        return Running(handle=job["id"], addresses=report.addresses, containers=report.containers)
    if job["state"] == "PENDING":
        return queued(job["id"], job["reason"])
    return report or Waiting(handle=job["id"])


def _ended(job: Mapping[str, Any], report: Waiting | Running | Ended | None) -> Ended:
    is_whole = isinstance(report, Ended)
    ended = report if isinstance(report, Ended) else Ended(handle=job["id"])
    ended = replace(ended, containers=report.containers if report else {})
    if job["stopped"] and job["state"] in ("", "CANCELLED", "COMPLETED", "FAILED"):
        return ended
    if "exceeded memory limit" in job["output"]:  # where Slurm polls, instead of using cgroups
        failure, what = _FAILURES["OUT_OF_MEMORY"]
    elif job["state"] in _FAILURES:
        failure, what = _FAILURES[job["state"]]
    elif report and job["runner"].get("interrupted"):
        failure, what = "Interrupted", "it was told to stop outside Kubernetes"
    elif is_whole:
        return ended
    elif job["state"]:
        failure, what = "RunnerFailed", f"its runner ended early: {job['output'].strip()}"
    else:
        failure, what = "JobLost", "it ended with no result, and Slurm has forgotten why"
    message = f"Slurm job {job['id']}: {what}"
    return replace(ended, failure=failure, message=message, preempted=failure == "Preempted")


def _report(job: Mapping[str, Any]) -> Any:
    """A damaged file counts as none."""
    try:
        return replace(_decoded(job["runner"]["state"], job["id"]), handle=job["id"])
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _decoded(given: Mapping[str, Any], job_id: str) -> Any:
    """A container's id is the job's, with the container's position and attempt."""
    fields = {name: value for name, value in given.items() if name != "kind"}
    if fields["handle"]:
        fields["handle"] = "-".join([job_id, *fields["handle"].split("-")[4:]])
    fields["containers"] = {n: _decoded(state, job_id) for n, state in given["containers"].items()}
    fields["previous"] = given["previous"] and _decoded(given["previous"], job_id)
    for name in fields.keys() & {"started_at", "finished_at"}:
        fields[name] = given[name] and datetime.fromisoformat(given[name])
    return _KINDS[given["kind"]](**fields)
