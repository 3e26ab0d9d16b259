"""The files that one host of a Slurm site writes, and another reads or removes."""

import errno
import os
import time
from base64 import b64decode
from pathlib import Path

import pytest

from vknode import Ended
from vknode.host.shim.main import RECORD
from vknode.providers.slurm.formats.state_file import encode_state
from vknode.providers.slurm.login.cleaning import remove_unused
from vknode.providers.slurm.login.jobs import Jobs
from vknode.providers.slurm.login.logs import read_log, start_log
from vknode.providers.slurm.site.commands import Job
from vknode.providers.slurm.site.directory import JobDirectory
from vknode.providers.slurm.states import state_of

KEY = "vk1-a3b89e736b-17b788a70eeccbdc-0"
DAY = 24 * 3600


class OneJob:
    """Slurm's commands, at a site that has one job."""

    state = "PENDING"

    def submit(self, *_):
        return "7"

    def queue(self, _):
        return {KEY: [Job("7", self.state)]}


@pytest.fixture
def unseen(monkeypatch):
    """Paths that stay missing until their directory is listed, as they do on an NFS client."""
    paths = set()
    real_open, real_iterdir = Path.open, Path.iterdir

    def check(path):
        if paths & {path, *path.parents}:
            raise FileNotFoundError(path)

    def open_unless_unseen(path, *arguments, **options):
        check(path)
        return real_open(path, *arguments, **options)

    def iterdir(path):
        check(path)
        paths.difference_update([child for child in paths if child.parent == path])
        return real_iterdir(path)

    monkeypatch.setattr(Path, "open", open_unless_unseen)
    monkeypatch.setattr(Path, "iterdir", iterdir)
    return paths


def test_a_result_is_read_though_its_file_was_missing_at_the_last_poll(tmp_path, unseen):
    slurm = OneJob()
    jobs = Jobs(tmp_path, slurm, Path("/runner"))
    jobs.submit(KEY, {}, [], "")
    assert state_of(jobs.poll([])[KEY]).reason == "Queued"

    directory = JobDirectory(tmp_path / KEY)
    directory.claim("7")
    success = Ended(containers={"main": Ended(exit_code=0)})
    directory.store("state.json", {"final": True, "state": encode_state(success)})
    unseen.update(directory.path / name for name in ("claim", "state.json"))
    slurm.state = "COMPLETED"
    ended = state_of(jobs.poll([])[KEY])
    assert (ended.failure, ended.containers["main"].exit_code) == ("", 0)


def test_a_log_is_read_though_it_was_missing_and_only_as_far_as_it_has_arrived(tmp_path, unseen):
    files = tmp_path / "processes/attempt"
    files.mkdir(parents=True)
    (files / "status.json").write_text("{}")
    record = RECORD.pack(1, 1, 3) + b"hi\n"
    (files / "log.0").write_bytes(record + bytes(100))
    unseen.update([files.parent, files, *files.iterdir()])
    block = read_log(JobDirectory(tmp_path), "attempt", [0, 0])
    assert (len(block["pieces"]), block["position"], block["over"]) == (1, [0, len(record)], False)


def test_the_tail_of_a_log_is_cut_at_the_site(tmp_path):
    files = tmp_path / "processes/attempt"
    files.mkdir(parents=True)
    (files / "log.0").write_bytes((RECORD.pack(1, 1, 4) + b"a\nb\n") * 1000)
    block = start_log(JobDirectory(tmp_path), "attempt", 3, None)
    assert [b64decode(data) for _, data in block["pieces"]] == [b"b\n", b"a\nb\n"]


def make(path, *, days):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    for each in (path, path.parent):
        os.utime(each, (time.time() - days * DAY,) * 2)


def live_job(work, name, image):
    job = JobDirectory(work / "nodes" / name / KEY)
    job.path.mkdir(parents=True)
    job.store("pod.json", {"images": {"main": {"path": str(image)}}})
    return job


def test_only_what_is_ours_and_no_job_has_used_for_long_is_removed(tmp_path):
    unused, moved, recent = (f"images/app-{digit * 20}" for digit in "123")
    idle, own, queued = (f"runners/{digit * 16}" for digit in "123")
    old = [f"{unused}/1.sif", f"{moved}/1.sif", f"{idle}/a"]
    kept = [f"{moved}/2.sif", f"{moved}/3.sif", f"{moved}/4.sif", f"{own}/a", f"{queued}/a"]
    kept += ["images/cats/1.jpg", "images/mine.sif", "runners/marathon/times"]
    for name in (*old, *kept):
        make(tmp_path / name, days=31)
    make(tmp_path / recent / "5.sif", days=29)
    job = live_job(tmp_path, "another-node", tmp_path / moved / "2.sif")
    job.write("runner", str(tmp_path / queued))
    newer = {"images": {"main": {"path": str(tmp_path / moved / "3.sif")}}}
    Jobs(job.path.parent, OneJob(), Path()).update(KEY, newer)

    remove_unused(tmp_path, tmp_path / own, 30 * DAY)
    files = (path for path in tmp_path.glob("[ir]*/**/*") if path.is_file())
    assert {str(path.relative_to(tmp_path)) for path in files} == {*kept, f"{recent}/5.sif"}


def test_no_runner_is_removed_while_a_queued_job_does_not_say_which_it_needs(tmp_path):
    file = tmp_path / "runners" / ("0" * 16) / "main.py"
    make(file, days=31)
    live_job(tmp_path, "node", "/image.sif")
    remove_unused(tmp_path, tmp_path / "runners/own", 30 * DAY)
    assert file.exists()


@pytest.mark.parametrize(("failures", "reason"), [(2, "Queued"), (99, None)])
def test_a_file_that_cannot_be_read_fails_no_poll(tmp_path, monkeypatch, failures, reason):
    jobs = Jobs(tmp_path, OneJob(), Path("/runner"))
    jobs.submit(KEY, {}, [], "")
    JobDirectory(tmp_path / KEY).claim("7")
    errors = [OSError(errno.ESTALE, "Stale file handle")] * failures
    real_read = Path.read_text

    def read_text(path, **options):
        if errors:
            raise errors.pop()
        return real_read(path, **options)

    monkeypatch.setattr(Path, "read_text", read_text)
    assert getattr(state_of(jobs.poll([])[KEY]), "reason", None) == reason
