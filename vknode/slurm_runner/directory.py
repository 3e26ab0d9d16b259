"""One job's private directory on the shared file system. Later releases must read these files.

pod.json     by the login node: the resolved pod, Secrets included
job          by the login node: the id that sbatch gave
stop         by the login node: the grace period, in seconds
claim        by the first job that starts: its id. No other job may run the pod
state.json   by that job: the pod's state, Events and usage
output       by Slurm: what the runner itself prints
processes/   the containers' logs, as the `process` provider keeps them
pods/        the pod's volumes
"""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vknode.trees import remove_tree

VERSION = 1


@dataclass(frozen=True)
class JobDirectory:
    path: Path

    def read(self, name: str) -> str:
        """Empty if there is no such file."""
        try:
            return (self.path / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def write(self, name: str, text: str) -> None:
        """A reader sees the old file or the new one."""
        number, partial = tempfile.mkstemp(prefix="partial-", dir=self.path)
        try:
            with os.fdopen(number, "w") as file:
                file.write(text)
            Path(partial).replace(self.path / name)
        finally:
            Path(partial).unlink(missing_ok=True)

    def load(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing, damaged or of another version."""
        with suppress(ValueError):
            content = json.loads(self.read(name))
            if isinstance(content, dict) and content.get("version") == VERSION:
                return content
        return None

    def store(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"version": VERSION, **content}))

    def claim(self, job: str) -> bool:
        """True for the first caller only, on whichever host."""
        try:
            with (self.path / "claim").open("x") as file:
                file.write(job)
        except FileExistsError:
            return False
        return True

    def remove_secrets(self) -> None:
        """Everything but the logs and the result."""
        for file in (self.path / "pod.json", *self.path.glob("partial-*")):
            file.unlink(missing_ok=True)
        for tree in (self.path / "pods", *self.path.glob("processes/*/work")):
            remove_tree(tree)
