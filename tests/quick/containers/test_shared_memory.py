"""Volumes in `/dev/shm` go once their pod is gone. A directory of the test's stands in for it."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import anyio
import pytest

from tests.support.tools import tool_dir
from vknode.containers.volumes import shared_memory
from vknode.containers.volumes.limits import StorageWatch
from vknode.containers.volumes.shared_memory import make_linked_directory, sweep

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")


@pytest.fixture
def secret_of(tmp_path, monkeypatch):
    """Makes a pod with a Secret in the state directory of this name, and returns the volume."""
    (tmp_path / "shm").mkdir()
    monkeypatch.setattr(shared_memory, "HOST_TMPFS", tmp_path / "shm")

    def secret_of(state):
        pod = tmp_path / state / "pods/key"
        pod.mkdir(parents=True, exist_ok=True)
        volume = make_linked_directory(pod / "shm") / "secret"
        volume.mkdir()
        return volume

    return secret_of


@pytest.mark.real_time
async def test_a_runtime_that_starts_sweeps_only_what_has_lost_its_pod(secret_of, tmp_path):
    kept = secret_of("another")
    lost = [secret_of("wiped"), secret_of("made again")]
    shutil.rmtree(tmp_path / "wiped")
    shutil.rmtree(tmp_path / "made again")
    new = secret_of("made again")
    unrecorded = tmp_path / "shm/vknode-trial"
    unrecorded.mkdir(0o700)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(StorageWatch(SimpleNamespace(runtime=None), list).watch_disks)
        with anyio.fail_after(4):
            while any(volume.parent.exists() for volume in lost):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        tasks.cancel_scope.cancel()
    sweep()
    assert set((tmp_path / "shm").iterdir()) == {kept.parent, new.parent, unrecorded}


def test_a_volume_stays_for_as_long_as_a_container_has_it_mounted(secret_of, tmp_path):
    volume = secret_of("wiped")
    shutil.rmtree(tmp_path / "wiped")
    mounting = [tool_dir("bubblewrap") / "bwrap", "--bind", "/", "/", "--bind", volume, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*mounting, "sh", "-c", "echo; cat"], **pipes) as container:
        assert container.stdout.readline()
        sweep()
        assert volume.exists()
    sweep()
    assert not volume.parent.exists()


@pytest.mark.parametrize("change", [{"mount": ["/", "/", "nfs", "a:/b"]}, {"version": 2}])
def test_a_volume_stays_if_its_owner_may_only_be_out_of_sight(secret_of, tmp_path, change):
    volume = secret_of("hidden")
    shutil.rmtree(tmp_path / "hidden")
    record = volume.parent / ".owner"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    sweep()
    assert volume.exists()
