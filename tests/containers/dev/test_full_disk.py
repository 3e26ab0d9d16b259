import pytest

from tests.support.agents import run_vknode
from tests.support.disks import small_disk
from tests.support.engines import run


@pytest.mark.parametrize("size", ["4k", "12k", "1m"])
def test_a_full_disk_at_the_first_start_is_named_and_does_no_lasting_harm(tmp_path, size):
    with small_disk(tmp_path / "disk", size) as disk:
        command = ["dev", "--cluster-dir", disk / "cluster", "--", "kubectl", "get", "nodes"]
        failed = run_vknode(*command)
        assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
        assert "No space left on device" in failed.stderr or "0 MiB free" in failed.stderr

        run("mount", "-o", "remount,size=500m", disk)
        done = run_vknode(*command)
        assert " Ready " in done.stdout, done.stderr
