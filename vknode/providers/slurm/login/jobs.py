"""One node's jobs, from the login node. Any method may be repeated, or cut off at any point.

A pod runs at most once, however many jobs are submitted for it: only one can make its `claim`.
So a submission with an unknown outcome is simply made again, and a poll cancels the jobs that lost.
`site/directory.py` lists the files, and `formats/calls.py` says what each call promises.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vknode.contract.run import parse_key
from vknode.providers.slurm.formats.calls import PolledJob
from vknode.providers.slurm.formats.pod_file import StagedPod, replacing
from vknode.providers.slurm.formats.state_file import RunnerReport
from vknode.providers.slurm.site.commands import Commands, Job
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.providers.slurm.site.failures import Failure, NoJob
from vknode.system.trees import remove_tree

_UNDECIDED = Job("", "UNDECIDED")
"""This stands for a job that the next poll must look for again."""
_FINAL_STATES = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)
_OUTPUT_SHOWN = 500


class Jobs:
    """This submits, polls and stops the jobs whose directories are in `root`."""

    def __init__(self, root: Path, commands: Commands, runner: Path) -> None:
        self._root = root
        self._commands = commands
        self._runner = runner
        self._missed: dict[str, str] = {}
        """These are the ids, by key, of the jobs that the previous poll did not find in squeue."""

    def directory(self, key: str) -> JobDirectory:
        return JobDirectory(self._root / key)

    def submit(self, key: str, staged: StagedPod, options: Sequence[str], script: str) -> str:
        """Return the id of the pod's job, which is a new one unless the pod has one already."""
        directory = self.directory(key)
        job_id = self._earlier_submission(directory)
        if job_id:
            return job_id
        directory.path.mkdir(exist_ok=True)
        directory.write("runner", str(self._runner))
        directory.store("pod.json", staged)
        try:
            job_id = self._commands.submit(directory.path, options, script)
        except NoJob:
            # An empty claim makes sure that no job runs the pod while its directory is removed.
            if not directory.claim(""):
                return directory.read("claim")  # an earlier submission has come through after all
            remove_tree(directory.path)
            raise
        directory.write("job", job_id)
        return job_id

    def update(self, key: str, staged: StagedPod) -> None:
        """Replace `pod.json`, unless the job has ended and removed it along with its Secrets."""
        directory = self.directory(key)
        if "pod.json" in directory.names():
            directory.store("pod.json", replacing(directory.load("pod.json"), staged))

    def stop(self, key: str, grace: float | None, overdue: bool, listed: bool) -> None:
        """Write the `stop` file for the runner, and cancel the job if no runner will heed it.

        A runner looks for `stop` after it has made its claim, so with no claim nothing runs.
        """
        directory = self.directory(key)
        if not directory.path.exists() and not listed:
            return  # it was never submitted, so spare the controller
        try:
            if grace is not None:
                directory.write("stop", str(grace))
        except OSError:
            if grace and directory.path.exists():
                raise
            overdue = True  # a full disk must not prevent the kill
        if overdue or not directory.read("claim"):
            self._commands.cancel(f"--name={key}")

    def release(self, key: str) -> None:
        """Clean up after an ended job, in case its runner was killed before it could."""
        directory = self.directory(key)
        directory.remove_secrets()
        # Slurm may have lost track of the shims. Each kills its container once this file is gone.
        for status in directory.path.glob("processes/*/status.json"):
            status.unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        path = self.directory(key).path
        if not remove_tree(path):
            raise Failure(f"{path} cannot be removed")

    def poll(self, ended: Collection[str]) -> dict[str, PolledJob | None]:
        """Return every job by key, at the cost of one squeue. Those in `ended` are only named.

        Files are read after Slurm is asked, so that a job that has ended has written its last.
        """
        queue = self._commands.queue(self._root)
        keys = self._keys_of_directories()
        keys |= {key for key, listed in queue.items() if any(map(_is_live, listed))}
        jobs = {}
        reports = {}
        for key in keys.difference(ended):
            try:
                jobs[key] = self._job_of_pod(key, queue.get(key, []))
                reports[key] = RunnerReport(self.directory(key).load("state.json"))
            except OSError:  # one job's files must not keep the others from being seen
                jobs[key] = _UNDECIDED
                reports[key] = RunnerReport(None)
        jobs |= self._settle_missed_jobs(jobs, reports)

        answer: dict[str, PolledJob | None] = dict.fromkeys(keys)
        for key, job in jobs.items():
            answer[key] = self._describe(key, job, reports[key])
        return answer

    def _earlier_submission(self, directory: JobDirectory) -> str:
        """Return the id of a job that was submitted for this pod before, or "" if there is none."""
        if not directory.path.exists():
            return ""
        job_id = directory.read("claim") or directory.read("job")
        if job_id:
            return job_id
        listed = self._commands.queue(self._root).get(directory.path.name)
        if listed:  # the helper was cut off between sbatch and its record of the answer
            directory.write("job", listed[0].id)
            return listed[0].id
        if "claim" in directory.names():  # the claim is empty, so a removal was cut off
            remove_tree(directory.path)
        return ""

    def _keys_of_directories(self) -> set[str]:
        directories = [entry.name for entry in os.scandir(self._root) if entry.is_dir()]
        return {name for name in directories if parse_key(name) is not None}

    def _job_of_pod(self, key: str, listed: list[Job]) -> Job:
        """Return the job that has the pod's claim, or is to get it. Cancel those that have lost.

        The job has no state if squeue does not list it, and no id either if none was submitted.
        """
        directory = self.directory(key)
        job_id = directory.read("claim")
        if job_id:
            self._cancel_all_but(job_id, listed)
        elif listed:
            return next(filter(_is_live, listed), listed[-1])
        else:
            job_id = directory.read("job")
        for job in listed:
            if job.id == job_id:
                return job
        return Job(job_id, "")

    def _cancel_all_but(self, job_id: str, listed: list[Job]) -> None:
        others = [job.id for job in listed if job.id != job_id and _is_live(job)]
        if others:
            with suppress(Failure):  # such a job ends by itself when it fails to make the claim
                self._commands.cancel(*others)

    def _settle_missed_jobs(
        self, jobs: Mapping[str, Job], reports: Mapping[str, RunnerReport]
    ) -> dict[str, Job]:
        """Return corrections for the jobs that were submitted, but that squeue has not listed.

        A job may have been submitted since squeue answered, so it is undecided until it has been
        missed twice. Then Slurm has forgotten it, and accounting may know how it ended.
        """
        missed = {key: job.id for key, job in jobs.items() if job.id and not job.state}
        missed_before = self._missed
        self._missed = missed
        corrections = {}
        unexplained = {}
        for key, job_id in missed.items():
            if missed_before.get(key) != job_id:
                corrections[key] = _UNDECIDED
            elif not _has_ended_by_itself(reports[key]):
                unexplained[key] = job_id
        if unexplained:
            corrections |= self._commands.history(unexplained)
        return corrections

    def _describe(self, key: str, job: Job, report: RunnerReport) -> PolledJob:
        described = PolledJob(
            id=job.id,
            state=job.state,
            node=job.node,
            reason=job.reason,
            live=_is_live(job),
            runner=report.content,
        )
        if job.id and not _is_live(job):
            directory = self.directory(key)
            described["stopped"] = bool(directory.read("stop"))
            described["output"] = directory.read("output")[-_OUTPUT_SHOWN:]
        return described


def _is_live(job: Job) -> bool:
    """Say whether a job may still run. A state that a later Slurm adds counts as a passing one."""
    return bool(job.state) and job.state not in _FINAL_STATES


def _has_ended_by_itself(report: RunnerReport) -> bool:
    return report.is_final and not report.was_interrupted
