"""Slurm's commands. Their arguments never pass through a shell."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

REQUIRED = ("sbatch", "squeue", "scancel", "sinfo", "srun")
_TIMEOUT = 60
# A user's defaults would filter the answers, or change the jobs.
_DEFAULTS = re.compile("(SBATCH|SQUEUE|SCANCEL|SINFO|SACCT)_|SLURM_(JOB|STEP|CLUSTERS|EXPORT)")
_LIMIT = re.compile("(Max|Grp)Submit")
_WRONG = re.compile(
    "invalid (?!auth|cred|protocol)|unrecognized|not available|satisfied|violates|exceeds|more pro",
    re.IGNORECASE,
)
_OUT_OF_SERVICE = re.compile(r"^(down|drain|fail|future|inval|maint|unk)|\*$")
_GPUS = re.compile(r"\bgpu(?::[^:,(]+)?:([0-9]+)")


class Failure(Exception):
    """The agent is told the message, and the name of the class."""


class OverLimit(Failure):
    """sbatch made no job, but may later."""


class Refused(Failure):
    """sbatch made no job, and never will."""


class Job(NamedTuple):
    id: str
    state: str
    node: str = ""
    reason: str = ""


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _DEFAULTS.match(name)}


def submit(directory: Path, options: Sequence[str], script: str) -> str:
    """The job's id. After a plain Failure, there may be a job all the same."""
    ours = ["--parsable", "--no-requeue", "--export=ALL", f"--job-name={directory.name}"]
    files = [f"--chdir={directory}", "--output=output", "--open-mode=append"]
    try:
        answer = _run("sbatch", *options, *ours, *files, stdin=script)
    except Failure as error:
        if _LIMIT.search(str(error)):
            raise OverLimit(str(error)) from None
        raise Refused(str(error)) if _WRONG.search(str(error)) else error from None
    if not (found := re.search(r"^([0-9]+)(;.*)?$", answer, re.MULTILINE)):
        raise Failure(f"sbatch printed no job id: {answer[-200:]}")
    return found[1]


def cancel(*selection: str) -> None:
    _run("scancel", "--quiet", f"--user={os.getuid()}", *selection)


def queue(root: Path) -> dict[str, list[Job]]:
    """The jobs whose directories are in `root`, by directory and oldest first."""
    line = re.compile(rf"([0-9]+)\|(\w+)\|([^|]*)\|{re.escape(str(root))}/([\w-]+)\|(.*)")
    listed = _run("squeue", "--me", "--all", "--noheader", "--states=all", "-o%i|%T|%N|%Z|%r")
    jobs = defaultdict(list)
    for found in filter(None, map(line.fullmatch, listed.splitlines())):
        jobs[found[4]].append(Job(found[1], found[2], found[3], found[5]))
    return {key: sorted(found, key=lambda job: int(job.id)) for key, found in jobs.items()}


def history(ids: Mapping[str, str]) -> dict[str, Job]:
    """What accounting knows of jobs that squeue has forgotten, by name. It may know nothing."""
    known = {}
    with suppress(Failure):
        jobs = f"--jobs={','.join(ids.values())}"
        for line in _run("sacct", "-nXP", jobs, "--format=JobID,State,JobName").splitlines():
            job, state, name = [*line.split("|"), "", ""][:3]
            if ids.get(name) == job:
                known[name] = Job(job, state.partition(" ")[0])  # as in "CANCELLED by 0"
    return known


def capacity(partitions: Iterable[str]) -> dict[str, int]:
    """Of the nodes in service in these partitions. The empty name stands for the default one."""
    listed = _run("sinfo", "--all", "--noheader", "--Node", "-o%P|%N|%T|%c|%m|%G")
    rows = [line.split("|") for line in listed.splitlines() if line.count("|") == 5]
    names = {row[0].rstrip("*"): row[0] for row in rows}
    default = next((shown for shown in names.values() if shown.endswith("*")), None)
    known = names | ({"": default} if default else {})
    for name in set(partitions) - known.keys():
        problem = f"no partition {name!r}" if name else "no default partition"
        raise Failure(f"Slurm has {problem}: set `partition` to one of {', '.join(names)}")
    wanted = {known[name] for name in partitions}
    in_service = (row for row in rows if row[0] in wanted and not _OUT_OF_SERVICE.search(row[2]))
    nodes = {row[1]: row for row in in_service}.values()
    return {
        "cpus": sum(int(node[3]) for node in nodes),
        "mebibytes": sum(int(node[4]) for node in nodes),
        "gpus": sum(int(count) for node in nodes for count in _GPUS.findall(node[5])),
    }


def _run(*command: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            env=environment(),
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"{command[0]} gave no answer within {_TIMEOUT}s") from None
    except (OSError, ValueError) as error:
        raise Failure(f"{command[0]} cannot be run: {error}") from None
    if done.returncode:
        raise Failure(" ".join(done.stderr.split()) or f"{command[0]} exited {done.returncode}")
    return done.stdout
