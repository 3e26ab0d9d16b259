"""Removing the images and runners that no job has used for a long time. This blocks.

The modification time of each directory in `images/` and `runners/` is that of its latest use.
Several agents may share a work directory, so the jobs of every node count.
"""

import math
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from vknode.providers.slurm.formats.pod_file import images_in_use
from vknode.providers.slurm.formats.state_file import RunnerReport
from vknode.providers.slurm.login.images import LAYERS
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.providers.slurm.site.engine import ApptainerEngine
from vknode.system.trees import remove_tree

_REMOVED = "vknode-removed-"
_OURS = {
    "runners": re.compile(f"[0-9a-f]{{16}}|{_REMOVED}.*"),
    "images": re.compile(f".*-[0-9a-f]{{20}}|{_REMOVED}.*"),
}
"""Only entries with such names are removed, since a user may keep other things beside them."""
_DAY = 24 * 3600
_TIME_TO_SUBMIT = 3600
"""A pod may have been given an image this long before its job's directory says so."""


def remove_unused(work_dir: Path, own_runner: Path, seconds: float) -> None:
    """Remove what has not been used for so many seconds, and mark what is in use as used now."""
    runners = _made_by_us(work_dir, "runners")
    used_names = _names_in_use(work_dir, own_runner, runners)
    cutoff = time.time() - seconds
    for directory in (*runners, *_made_by_us(work_dir, "images")):
        with suppress(FileNotFoundError):  # another agent was quicker
            if directory.name in used_names:
                os.utime(directory)
            elif directory.stat().st_mtime < cutoff:
                _remove(directory)
            _remove_replaced_images(directory, used_names, cutoff)
    _remove_old_layers(work_dir / "images" / LAYERS, seconds)


def _names_in_use(work_dir: Path, own_runner: Path, runners: list[Path]) -> set[str]:
    """Return the names of the runners, image files and image directories that jobs still need."""
    used = {own_runner}
    for pod_file in work_dir.glob("nodes/*/*/pod.json"):  # an ended job has none
        job = JobDirectory(pod_file.parent)
        used.update(map(Path, images_in_use(job.load("pod.json"))))
        runner = _runner_of(job)
        if runner:
            used.add(Path(runner))
        else:
            used.update(runners)  # it may need any of them
    return {path.name for path in used} | {path.parent.name for path in used}


def _made_by_us(work_dir: Path, kind: str) -> list[Path]:
    found = work_dir.glob(f"{kind}/*/")
    return [directory for directory in found if _OURS[kind].fullmatch(directory.name)]


def _runner_of(job: JobDirectory) -> str:
    """Return the path of a job's runner, or "" if only its script in Slurm's queue names that."""
    report = RunnerReport(job.load("state.json"))
    if report.exists:
        return report.runner
    return job.read("runner")


def _remove(directory: Path) -> None:
    """Move a directory away and remove it there, so that nobody takes a part for the whole."""
    away = Path(tempfile.mkdtemp(prefix=_REMOVED, dir=directory.parent))
    try:
        directory.rename(away / "old")
    finally:
        remove_tree(away)


def _remove_replaced_images(directory: Path, used_names: set[str], cutoff: float) -> None:
    """Remove the old files of a tag that has moved on."""
    files = sorted(directory.glob("[0-9]*.sif"))  # each is named after the time of its pull
    if not files or files[-1].stat().st_mtime > time.time() - _TIME_TO_SUBMIT:
        return
    for file in files[:-1]:
        if file.name not in used_names and file.stat().st_mtime < cutoff:
            file.unlink()


def _remove_old_layers(layers: Path, seconds: float) -> None:
    """Have Apptainer clean its own cache, which it can do only by whole days."""
    engine = ApptainerEngine.find()
    if engine and layers.exists():
        days = math.ceil(seconds / _DAY)
        engine.run("cache", "clean", "--force", f"--days={days}", CACHEDIR=str(layers))
