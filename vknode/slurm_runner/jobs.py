"""One node's jobs, from the login node. Any method may be repeated, or cut off at any point.

A pod runs at most once, however many jobs are submitted for it: only one can make its `claim`.
So a submission with an unknown outcome is simply made again.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.slurm_runner import commands
from vknode.slurm_runner.commands import Failure, Job, OverLimit, Refused
from vknode.slurm_runner.directory import JobDirectory
from vknode.trees import remove_tree

_UNDECIDED = Job("", "UNDECIDED")
_OUTPUT_SHOWN = 500


class Jobs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._missed: dict[str, str] = {}

    def directory(self, key: str) -> JobDirectory:
        return JobDirectory(self._root / key)

    def submit(self, key: str, pod: dict[str, Any], options: Sequence[str], script: str) -> str:
        directory = self.directory(key)
        if job := self._earlier_job(directory):
            return job
        directory.path.mkdir(exist_ok=True)
        directory.store("pod.json", pod)
        try:
            job = commands.submit(directory.path, options, script)
        except (OverLimit, Refused):
            if not directory.claim(""):  # an earlier submission has come through after all
                return directory.read("claim")
            remove_tree(directory.path)
            raise
        directory.write("job", job)
        return job

    def update(self, key: str, pod: dict[str, Any]) -> None:
        if ((directory := self.directory(key)).path / "pod.json").exists():
            directory.store("pod.json", pod)

    def stop(self, key: str, grace: float | None, overdue: bool, listed: bool) -> None:
        """A runner looks for `stop` after it has made its claim, so with no claim nothing runs."""
        if not ((directory := self.directory(key)).path.exists() or listed):
            return  # it was never submitted, so spare the controller
        try:
            if grace is not None:
                directory.write("stop", str(grace))
        except OSError:
            if grace and directory.path.exists():
                raise
            overdue = True  # a full disk must not prevent the kill
        if overdue or not directory.read("claim"):
            commands.cancel(f"--name={key}")

    def release(self, key: str) -> None:
        """The job has ended. If its runner was killed, Slurm may have lost track of its shims."""
        (directory := self.directory(key)).remove_secrets()
        for status in directory.path.glob("processes/*/status.json"):
            status.unlink(missing_ok=True)  # a shim kills its container once this file is gone

    def remove(self, key: str) -> None:
        if not remove_tree(path := self.directory(key).path):
            raise Failure(f"{path} cannot be removed")

    def poll(self, ended: Collection[str]) -> dict[str, dict[str, Any] | None]:
        """Every job by key, for one squeue. Those whose end the agent knows are only named.

        Files are read after Slurm is asked, so that a job that has ended has written its last.
        """
        queue = commands.queue(self._root)
        keys = {path.name for path in self._root.iterdir()}
        keys |= {key for key, jobs in queue.items() if any(map(_is_live, jobs))}
        jobs = {key: self._job(key, queue.get(key, [])) for key in keys.difference(ended)}
        states = {key: self.directory(key).load("state.json") for key in jobs}

        # A job may have been submitted since squeue answered, so it must be missed twice.
        missed = {key: job.id for key, job in jobs.items() if job.id and not job.state}
        forgotten, self._missed = dict(missed.items() & self._missed.items()), missed
        jobs |= dict.fromkeys(missed.keys() - forgotten.keys(), _UNDECIDED)
        if unclear := {key: job for key, job in forgotten.items() if not _is_final(states[key])}:
            jobs |= commands.history(unclear)
        described = {key: self._describe(key, job, states[key]) for key, job in jobs.items()}
        return dict.fromkeys(keys) | described

    def _earlier_job(self, directory: JobDirectory) -> str:
        if not directory.path.exists():
            return ""
        if job := directory.read("claim") or directory.read("job"):
            return job
        if found := commands.queue(self._root).get(directory.path.name):
            directory.write("job", found[0].id)
            return found[0].id
        if (directory.path / "claim").exists():  # a removal was cut off
            remove_tree(directory.path)
        return ""

    def _job(self, key: str, listed: list[Job]) -> Job:
        """The one that has the claim, or is to get it. Any other is cancelled."""
        directory = self.directory(key)
        if claim := directory.read("claim"):
            if others := [job.id for job in listed if job.id != claim and _is_live(job)]:
                with suppress(Failure):
                    commands.cancel(*others)
        elif listed:
            return next(filter(_is_live, listed), listed[-1])
        wanted = claim or directory.read("job")
        return next((job for job in listed if job.id == wanted), Job(wanted, ""))

    def _describe(self, key: str, job: Job, state: dict[str, Any] | None) -> dict[str, Any]:
        described: dict[str, Any] = {**job._asdict(), "live": _is_live(job), "runner": state}
        if job.id and not _is_live(job):
            directory = self.directory(key)
            described["stopped"] = bool(directory.read("stop"))
            described["output"] = directory.read("output")[-_OUTPUT_SHOWN:]
        return described


def _is_live(job: Job) -> bool:
    """A state that a later Slurm adds is more likely a passing one."""
    ends = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
    return job.state not in ("", *ends.split())


def _is_final(state: dict[str, Any] | None) -> bool:
    return bool(state and state.get("final") and not state.get("interrupted"))
