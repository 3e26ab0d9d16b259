"""Directories on the site's shared file system, and the files that a job has there. This blocks.

Each job has a private directory with these files, which later releases must still read:

    pod.json     by the login helper: the resolved pod, Secrets included (`formats/pod_file.py`)
    runner       by the login helper: the path of the copy of vknode that the job's script runs
    job          by the login helper: the id that sbatch gave
    stop         by the login helper: the grace period, in seconds
    claim        by the first job that starts: its id. No other job may run the pod
    host.json    by that job, at once: its node and its Python, for the bridge. Not in 0.2.0
    state.json   by that job: the pod's state, Events and usage (`formats/state_file.py`)
    control      by that job: the socket of `job/sessions.py`
    gateway      by that job: the socket of `host/network/`, if the pod has a network of its own
    processes/   by that job: the containers' logs, as the `process` provider keeps them, and
                 the files of the pod's tasks (`formats/step_files.py`)
    pods/        by a job of release 0.2.0: the pod's volumes. Others use `job/scratch.py`
    output       by Slurm: what the runner itself prints

An NFS client remembers for up to a minute that a file is missing, though another host has made it
since. Listing the directory makes it ask again, so every read here begins with that.
"""

import errno
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vknode.system.files import PARTIAL_PREFIX, write_atomically
from vknode.system.trees import remove_tree

VERSION = 1
_READ_ATTEMPTS = 3


@dataclass(frozen=True)
class SiteDirectory:
    """This is a directory whose files are written on one host, and read on another."""

    path: Path

    def names(self) -> list[str]:
        """Return what the directory holds now, or nothing if it is gone."""
        try:
            return [child.name for child in self.path.iterdir()]
        except FileNotFoundError:
            return []

    def read(self, name: str) -> str:
        """Return the text of a file, or "" if there is no such file."""
        for _ in range(_READ_ATTEMPTS - 1):
            try:
                return self._read_once(name)
            except OSError as error:
                if error.errno != errno.ESTALE:  # another NFS client has just replaced it
                    raise
        return self._read_once(name)

    def write(self, name: str, text: str) -> None:
        """Write a file so that a reader sees either the old text or the new."""
        write_atomically(self.path / name, os.fsencode(text))  # the text may be a path

    def load(self, name: str) -> dict[str, Any] | None:
        """Return what `store` wrote, or None if it is missing, damaged or of another version."""
        try:
            content = json.loads(self.read(name))
        except ValueError:
            return None
        if isinstance(content, dict) and content.get("version") == VERSION:
            return content
        return None

    def store(self, name: str, content: dict[str, Any]) -> None:
        """Write a file of JSON, with the version of its format."""
        self.write(name, json.dumps({"version": VERSION, **content}))

    def _read_once(self, name: str) -> str:
        with suppress(FileNotFoundError):
            if name in self.names():
                return (self.path / name).read_text(errors="replace")
        return ""


class JobDirectory(SiteDirectory):
    """This is the directory of one pod's job. It is named after the key of the pod's run."""

    def claim(self, job_id: str) -> bool:
        """Take the sole right to run the pod. Only the first caller, on any host, gets True."""
        try:
            with (self.path / "claim").open("x") as file:
                file.write(job_id)
        except FileExistsError:
            return False
        return True

    def remove_secrets(self) -> None:
        """Remove every file that may hold a Secret, and keep the logs and the result."""
        for name in self.names():
            if name == "pod.json" or name.startswith(PARTIAL_PREFIX):
                (self.path / name).unlink(missing_ok=True)
        for tree in (*self.path.glob("pods"), *self.path.glob("processes/*/work")):
            remove_tree(tree)
