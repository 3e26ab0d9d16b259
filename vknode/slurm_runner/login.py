"""The agent's helper on the login node. It ends when its standard input does.

Each line of input is a request, `{"id": N, "call": NAME, "with": {…}}`, and is answered by
`{"id": N, "result": …}` or `{"id": N, "error": TEXT, "kind": CLASS}`, in any order. The call
`connect` instead joins the input and output to a running job; see `sessions.py`.
"""

import json
import os
import platform
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vknode.slurm_runner import commands, logs
from vknode.slurm_runner.commands import Failure
from vknode.slurm_runner.images import Images
from vknode.slurm_runner.jobs import Jobs


def main(work_dir: Path, root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    jobs, images, writing = Jobs(root), Images(work_dir), threading.Lock()
    calls: dict[str, Callable[..., object]] = {
        "check": _check,
        "capacity": lambda partitions: commands.capacity(partitions) | _host(root),
        "find_image": images.find,
        "pull_image": images.pull,
        "find_log": lambda key, **which: logs.find_log(jobs.directory(key), **which),
        "read_log": lambda key, **where: logs.read_log(jobs.directory(key), **where),
        **{call.__name__: call for call in (jobs.submit, jobs.update, jobs.poll)},
        **{call.__name__: call for call in (jobs.stop, jobs.release, jobs.remove)},
    }

    def serve(request: dict[str, Any]) -> None:
        try:
            answer = {"result": calls[request["call"]](**request["with"])}
        except Exception as error:
            answer = {"error": str(error), "kind": type(error).__name__}
        with writing:
            print(json.dumps({"id": request["id"], **answer}), flush=True)

    for line in sys.stdin.buffer:
        if (request := json.loads(line))["call"] == "connect":
            _connect(jobs, **request["with"])
        threading.Thread(target=serve, args=[request], daemon=True).start()
    os._exit(0)  # without waiting for a pull


def _check(apptainer: bool) -> None:
    needed = (*commands.REQUIRED, *["apptainer"] * apptainer)
    if missing := [name for name in needed if not shutil.which(name)]:
        otherwise = ", or set `runtime: none`" if missing == ["apptainer"] else ""
        raise Failure(
            f"{platform.node()} has no {', '.join(missing)} on its PATH:"
            f" add a line such as `module load NAME` to `setup`{otherwise}"
        )


def _host(root: Path) -> dict[str, Any]:
    return {"disk": shutil.disk_usage(root).total, "machine": platform.machine()}


def _connect(jobs: Jobs, key: str) -> None:
    """The job's own runner serves the session, since it may be of an earlier release."""
    directory = jobs.directory(key)
    if not (state := directory.load("state.json")) or state["final"]:
        sys.exit("the pod's job is not running")
    where = [f"--jobid={directory.read('claim')}", f"--chdir={directory.path}"]
    step = ["--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--quiet"]
    os.execvpe("srun", ["srun", *where, *step, *state["runner"], "connect"], commands.environment())
