"""Running Slurm's commands, and reading their answers. No argument ever passes through a shell."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vknode.providers.slurm.site.failures import Failure, of_sbatch

REQUIRED = ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun")
_TIMEOUT = 60
_ANSWER_SHOWN = 200
_USERS_DEFAULTS = re.compile(
    "(SBATCH|SQUEUE|SCANCEL|SCONTROL|SINFO|SACCT)_|SLURM_(JOB|STEP|CLUSTERS|EXPORT|TIME_FORMAT)"
)
"""Variables with these names would filter the answers, or change the jobs."""


class Job(NamedTuple):
    """This is a job as Slurm lists it."""

    id: str
    state: str
    node: str = ""
    reason: str = ""


def environment() -> dict[str, str]:
    """Return the variables to run one of Slurm's commands with."""
    return {name: value for name, value in os.environ.items() if not _USERS_DEFAULTS.match(name)}


@dataclass(frozen=True)
class Commands:
    """This runs the commands for one cluster. Each method blocks, and may raise Failure."""

    cluster: str = ""
    """This is the name for `--clusters`. It is empty for the host's own cluster."""

    def words(self, program: str, *arguments: str) -> list[str]:
        """Return the command line that runs a program for this cluster."""
        where = [f"--clusters={self.cluster}"] if self.cluster else []
        return [program, *where, *arguments]

    def run(self, program: str, *arguments: str, stdin: str = "") -> str:
        """Return the command's output, in which times are seconds since 1970."""
        variables = environment()
        if program != "sbatch":  # sbatch would pass it on to the job
            variables["SLURM_TIME_FORMAT"] = "%s"
        try:
            done = subprocess.run(
                self.words(program, *arguments),
                input=stdin,
                capture_output=True,
                env=variables,
                errors="replace",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise Failure(f"{program} gave no answer within {_TIMEOUT}s") from None
        except (OSError, ValueError) as error:
            raise Failure(f"{program} cannot be run: {error}") from None
        if done.returncode:
            said = " ".join(done.stderr.split())
            raise Failure(said or f"{program} exited {done.returncode}")
        return done.stdout

    def submit(self, directory: Path, options: Sequence[str], script: str) -> str:
        """Return the new job's id. After a Failure that is no NoJob, there may be a job anyway."""
        ours = [
            "--parsable",
            "--no-requeue",
            "--export=ALL",
            f"--job-name={directory.name}",
            f"--chdir={directory}",
            "--output=output",
            "--open-mode=append",
        ]
        try:
            answer = self.run("sbatch", *options, *ours, stdin=script)
        except Failure as error:
            raise of_sbatch(str(error)) from None
        found = re.search(r"^([0-9]+)(;.*)?$", answer, re.MULTILINE)  # ID or ID;CLUSTER
        if not found:
            raise Failure(f"sbatch printed no job id: {answer[-_ANSWER_SHOWN:]}")
        return found[1]

    def cancel(self, *selection: str) -> None:
        """Cancel those of this user's jobs that the ids or the options of scancel select."""
        self.run("scancel", "--quiet", f"--user={os.getuid()}", *selection)

    def queue(self, root: Path) -> dict[str, list[Job]]:
        """Return the jobs whose directories are in `root`, by key and oldest first."""
        listed = self.run(
            "squeue", "--me", "--all", "--noheader", "--states=all", "-o%i|%T|%N|%Z|%r"
        )
        row = re.compile(
            r"(?P<id>[0-9]+)\|(?P<state>\w+)\|(?P<node>[^|]*)\|"
            rf"{re.escape(str(root))}/(?P<key>[\w-]+)\|(?P<reason>.*)"
        )
        by_key = defaultdict(list)
        for line in listed.splitlines():
            found = row.fullmatch(line)
            if found:
                job = Job(found["id"], found["state"], found["node"], found["reason"])
                by_key[found["key"]].append(job)
        for jobs in by_key.values():
            jobs.sort(key=lambda job: int(job.id))
        return dict(by_key)

    def history(self, ids: Mapping[str, str]) -> dict[str, Job]:
        """Return what accounting knows of jobs that squeue has forgotten, which may be nothing.

        Both `ids` and the result are by key, which is also each job's name.
        """
        selection = f"--jobs={','.join(ids.values())}"
        try:
            listed = self.run("sacct", "-nXP", selection, "--format=JobID,State,JobName")
        except Failure:  # a site need not have accounting
            return {}
        known = {}
        for line in listed.splitlines():
            columns = line.split("|")
            if len(columns) < 3:
                continue
            job_id, state, key = columns[:3]
            if ids.get(key) == job_id:  # Slurm may have used the id again for another job
                known[key] = Job(job_id, state.partition(" ")[0])  # as in "CANCELLED by 0"
        return known

    def settings(self) -> dict[str, str]:
        """Return the cluster's configuration, by the names of `slurm.conf`."""
        shown = self.run("scontrol", "show", "config")
        return dict(re.findall(r"(?m)^(\w+) += (.*)$", shown))
