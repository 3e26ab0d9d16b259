"""Jobs that stand in for pods at the far end of a channel, and a link to them with no agent."""

import json
import os
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.site import system
from tests.support.waiting import until
from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.link import LoginLink

KEY = "stand-in"


@dataclass(frozen=True)
class StandInJob:
    """This job's directory has only what a runner writes first."""

    id: str
    directory: Path


@contextmanager
def stand_in_job(site, *command, node="c1"):
    """Yields a running job of the site's user. Its command runs in its directory."""
    directory = site.user_directory() / KEY
    directory.mkdir()
    os.chown(directory, system.UID, system.UID)
    script = directory / "script"
    script.write_text('#!/bin/sh\nexec "$@"\n')
    options = ["--parsable", f"--nodelist={node}", f"--chdir={directory}"]
    job = StandInJob(site.as_user("sbatch", *options, script, *command), directory)
    try:
        until(lambda: job.id in site.jobs(states="RUNNING"), "the job to start")
        (directory / "claim").write_text(job.id)
        host = {"version": 1, "node": node, "python": system.PYTHON}
        (directory / "host.json").write_text(json.dumps(host))
        yield job
    finally:
        site.clear()


@asynccontextmanager
async def linked(config, directory):
    """Yields a connected link, which reaches the job that has this directory."""
    link = LoginLink()
    async with link.connected(SlurmConfig.model_validate(config), str(directory.parent)):
        yield link
