"""Images that are converted on the login node, before any allocation waits for them. This blocks.

`images/NAME/` is for one reference and set of credentials, so that no pod gets a private image
without its pull secret. `latest.json` there is a `StagedImage`, and names the newest file. A file
is never replaced, since a job may be reading it. `cleaning.py` removes what is no longer used.
"""

import fcntl
import filecmp
import hashlib
import json
import os
import re
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, cast

from vknode.providers.slurm.formats.pod_file import StagedImage
from vknode.providers.slurm.site.directory import SiteDirectory
from vknode.providers.slurm.site.engine import ApptainerEngine
from vknode.providers.slurm.site.failures import Failure

LAYERS = "layers"
"""This directory in `images/` is Apptainer's cache of downloads."""
_CONCURRENT_PULLS = 2
_FAILURE_KEPT = 10
"""For so many seconds after a pull has failed, callers get its error instead of a new pull."""
_DIGEST_LENGTH = 20
_LONGEST_READABLE_NAME = 60
_CONFIG_KEYS = ("Entrypoint", "Cmd", "WorkingDir")

_Logins: TypeAlias = Sequence[Sequence[str]]


class ConvertedImages:
    """This finds and pulls the work directory's images. `ImageQuery` explains the arguments."""

    def __init__(self, work_dir: Path) -> None:
        self._root = work_dir / "images"
        self._pulls: dict[str, Future[StagedImage]] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(_CONCURRENT_PULLS)

    def find(self, source: str, logins: _Logins, max_age: float | None) -> StagedImage | None:
        """Return an image if it is there and new enough. Raise Failure for a missing path."""
        if source.startswith("/"):
            if not Path(source).exists():
                raise Failure(f"there is no image {source}")
            return {"path": source, "config": _config_of(Path(source))}
        directory = self._directory(source, logins)
        latest = cast(StagedImage | None, directory.load("latest.json"))
        if not latest or not Path(latest["path"]).exists():
            return None
        os.utime(directory.path)  # `cleaning.py` takes this for the time of its latest use
        if max_age is not None and time.time() - latest["checked"] > max_age:
            return None
        return latest

    def pull(
        self, source: str, logins: _Logins, max_age: float | None, patience: float
    ) -> StagedImage | None:
        """Pull an image, or return None if that is still going on after `patience` seconds.

        All who want the same image share one pull.
        """
        name = self._directory(source, logins).path.name
        with self._lock:
            pull = self._pulls.get(name)
            if not pull:
                pull = self._pool.submit(self._pull, source, logins, max_age)
                self._pulls[name] = pull
                pull.add_done_callback(partial(self._forget, name))
        if not wait([pull], patience).done:
            return None
        return pull.result()

    def _forget(self, name: str, pull: Future[StagedImage]) -> None:
        delay = _FAILURE_KEPT if pull.exception() else 0
        threading.Timer(delay, self._pulls.pop, [name]).start()

    def _directory(self, source: str, logins: _Logins) -> SiteDirectory:
        digest = hashlib.sha256(json.dumps([source, logins]).encode()).hexdigest()
        readable = re.sub(r"[^\w.]+", "-", source.rpartition("/")[2])
        name = f"{readable[:_LONGEST_READABLE_NAME]}-{digest[:_DIGEST_LENGTH]}"
        return SiteDirectory(self._root / name)

    def _pull(self, source: str, logins: _Logins, max_age: float | None) -> StagedImage:
        directory = self._directory(source, logins)
        directory.path.mkdir(parents=True, exist_ok=True)
        with (directory.path / "lock").open("w") as lock:
            with suppress(OSError):  # without locks, another agent may do the same work
                fcntl.flock(lock, fcntl.LOCK_EX)
            found = self.find(source, logins, max_age)
            if found:
                return found  # another agent has pulled it meanwhile
            path = self._pull_file(source, logins, directory.path)
            latest = StagedImage(path=str(path), config=_config_of(path), checked=time.time())
            directory.store("latest.json", dict(latest))
        return latest

    def _pull_file(self, source: str, logins: _Logins, directory: Path) -> Path:
        """Return the file of the image as it is now, which is the old file if nothing differs."""
        old = self.find(source, logins, None)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            new = Path(scratch, "image.sif")
            self._convert(source, logins, new)
            if old and filecmp.cmp(new, old["path"], shallow=False):
                return Path(old["path"])
            return new.rename(directory / f"{time.time_ns()}.sif")

    def _convert(self, source: str, logins: _Logins, target: Path) -> None:
        """Run `apptainer pull` with each login in turn, or with none if there are none."""
        attempts = [{"DOCKER_USERNAME": user, "DOCKER_PASSWORD": secret} for user, secret in logins]
        if not attempts:
            attempts = [{}]
        cache = str(self._root / LAYERS)
        problems: list[str] = []
        for credentials in attempts:
            try:
                _engine().run("pull", str(target), source, **credentials, CACHEDIR=cache)
                return
            except Failure as error:
                if str(error) not in problems:
                    problems.append(str(error))
        raise Failure("; ".join(problems))


def _config_of(image: Path) -> dict[str, Any]:
    """Return the entry point, command and working directory of an image, if it has an OCI config.

    That config is one of the JSON objects in the file. Only an image from a registry has it.
    """
    with suppress(Failure, ValueError):
        listed = _engine().run("sif", "list", str(image))
        for number in re.findall(r"(?m)^([0-9]+) .*JSON", listed):
            found = json.loads(_engine().run("sif", "dump", number, str(image)))
            config = {key: found[key] for key in _CONFIG_KEYS if key in found}
            if config:
                return config
    return {}


def _engine() -> ApptainerEngine:
    engine = ApptainerEngine.find()
    if not engine:
        raise Failure("there is no apptainer on the PATH")
    return engine
