"""Images that are converted on the login node, before any allocation waits for them.

`images/NAME/` is for one reference and set of credentials, so that no pod gets a private image
without its pull secret. `latest.json` there names the file. A file is never replaced, since a job
may be reading it.
"""

import fcntl
import filecmp
import hashlib
import json
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from vknode.slurm_runner.commands import Failure
from vknode.slurm_runner.directory import JobDirectory

_CONCURRENT_PULLS = 2
_PULL_TIMEOUT = 3600
_FAILURE_KEPT = 10


class Images:
    def __init__(self, work_dir: Path) -> None:
        self._root = work_dir / "images"
        self._pulls: dict[str, Future[dict[str, Any]]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_CONCURRENT_PULLS)

    def find(
        self, source: str, logins: Sequence[Sequence[str]], max_age: float | None
    ) -> dict[str, Any] | None:
        """The `path` and the OCI `config` of an image that is there, and new enough."""
        if source.startswith("/"):
            if not Path(source).exists():
                raise Failure(f"there is no image {source}")
            return {"path": source, "config": _config(Path(source))}
        latest = self._directory(source, logins).load("latest.json")
        if not (latest and Path(latest["path"]).exists()):
            return None
        return latest if max_age is None or time.time() - latest["checked"] <= max_age else None

    def pull(
        self, source: str, logins: Sequence[Sequence[str]], max_age: float | None, patience: float
    ) -> dict[str, Any] | None:
        """As `find`, or None if it takes longer. Callers share a pull, and a recent failure."""
        name = self._directory(source, logins).path.name
        with self._lock:
            if not (future := self._pulls.get(name)):
                future = self._pulls[name] = self._pool.submit(self._pull, source, logins, max_age)
                future.add_done_callback(lambda done: self._forget(name, done))
        return future.result() if wait([future], patience).done else None

    def _forget(self, name: str, done: Future[dict[str, Any]]) -> None:
        delay = _FAILURE_KEPT if done.exception() else 0
        threading.Timer(delay, self._pulls.pop, [name]).start()

    def _directory(self, source: str, logins: Sequence[Sequence[str]]) -> JobDirectory:
        digest = hashlib.sha256(json.dumps([source, logins]).encode()).hexdigest()[:20]
        readable = re.sub(r"[^\w.]+", "-", source.rpartition("/")[2])[:60]
        return JobDirectory(self._root / f"{readable}-{digest}")

    def _pull(
        self, source: str, logins: Sequence[Sequence[str]], max_age: float | None
    ) -> dict[str, Any]:
        directory = self._directory(source, logins)
        directory.path.mkdir(parents=True, exist_ok=True)
        with (directory.path / "lock").open("w") as lock:
            with suppress(OSError):  # without locks, another agent may do the same work
                fcntl.flock(lock, fcntl.LOCK_EX)
            if found := self.find(source, logins, max_age):
                return found
            old = self.find(source, logins, None)
            with tempfile.TemporaryDirectory(dir=directory.path) as scratch:
                self._convert(source, logins, path := Path(scratch, "image.sif"))
                if old and filecmp.cmp(path, old["path"], shallow=False):
                    path = Path(old["path"])
                else:
                    path = path.rename(directory.path / f"{time.time_ns()}.sif")
            latest = {"path": str(path), "config": _config(path), "checked": time.time()}
            directory.store("latest.json", latest)
        return latest

    def _convert(self, source: str, logins: Sequence[Sequence[str]], target: Path) -> None:
        problems = []
        for login in logins or [()]:
            names = ("APPTAINER_DOCKER_USERNAME", "APPTAINER_DOCKER_PASSWORD")
            variables = dict(zip(names, login, strict=False))
            variables["APPTAINER_CACHEDIR"] = str(self._root / "layers")
            try:
                _apptainer("pull", str(target), source, **variables)
                return
            except Failure as error:
                problems.append(str(error))
        raise Failure("; ".join(dict.fromkeys(problems)))


def _config(image: Path) -> dict[str, Any]:
    """The entry point, command and working directory of an image that came from a registry."""
    with suppress(Failure, ValueError):
        for number in re.findall(r"(?m)^([0-9]+) .*JSON", _apptainer("sif", "list", str(image))):
            found = json.loads(_apptainer("sif", "dump", number, str(image)))
            if config := {k: found[k] for k in ("Entrypoint", "Cmd", "WorkingDir") if k in found}:
                return config
    return {}


def _apptainer(*arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["apptainer", "--silent", "--nocolor", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | variables,
            errors="replace",
            timeout=_PULL_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Failure("apptainer took more than an hour") from None
    if done.returncode:
        raise Failure(" ".join(done.stderr.split()).removeprefix("FATAL: "))
    return done.stdout
