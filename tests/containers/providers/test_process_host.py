"""The `process` provider on a host where things go wrong."""

import shutil
from pathlib import Path

import pytest

from tests.support.disks import filled, small_disk
from tests.support.engines import run
from tests.support.space import NEVER, status_of
from vknode.system.trees import mounts


@pytest.fixture
def disk(tmp_path):
    """Ask for it before `process`, so that it goes last."""
    with small_disk(tmp_path / "state") as disk:
        yield disk


def test_a_full_disk_neither_fails_nor_repeats_a_success_nor_blocks_a_stop(disk, process):
    process.start(variables={"TMPDIR": str(disk)})
    space, go = process.space, process.directory / "go"
    for policy in ("Never", "OnFailure"):
        script = f"echo run >> {process.directory}/{policy}; until [ -e {go} ]; do sleep 0.1; done"
        process.run(process.sh(script), name=policy.lower(), restartPolicy=policy)
    process.run(process.sh("sleep 100"), terminationGracePeriodSeconds=1)
    for name in ("never", "onfailure", "p"):
        space.wait_ready(name)
    with filled(disk):
        assert shutil.disk_usage(disk).free == 0
        go.touch()
        process.run(process.sh("true"), name="late", **NEVER)
        assert [
            status_of(space.wait_phase("Succeeded", name))["restartCount"]
            for name in ("never", "onfailure")
        ] == [0, 0]
        space.delete()
        space.wait_gone()
    space.wait_phase("Succeeded", "late")
    assert [(process.directory / name).read_text() for name in ("Never", "OnFailure")] == [
        "run\n"
    ] * 2


def test_removal_spares_what_a_pod_has_mounted_in_its_working_directory(process):
    (kept := process.directory / "kept").mkdir()
    (kept / "file").touch()
    process.start(bubblewrap="not-installed")
    try:
        process.output(process.sh(f"touch own; mkdir data; mount --bind {kept} data"))
        process.space.delete()
        left = Path(process.agent.wait_logged("volumes.left_behind")["path"])
    finally:
        for point, _ in mounts():
            if point.is_relative_to(process.state) and point.name == "data":
                run("umount", point)
    assert (kept / "file").exists()
    assert [path.name for path in left.rglob("*")] == ["work", "data"]
    shutil.rmtree(left)


def test_another_user_reaches_mounts_whose_parents_had_to_be_made(process):
    process.space.create("configmaps", "c", data={"key": "value"})
    mounts = [
        {"name": "c", "mountPath": "/etc/some-app/conf"},
        {"name": "s", "mountPath": "/scratch/deep/er"},
    ]
    script = """
        set -e; cat /var/run/secrets/kubernetes.io/serviceaccount/token > /dev/null
        touch /scratch/deep/er/file; cat /etc/some-app/conf/key
    """
    volumes = [{"name": "c", "configMap": {"name": "c"}}, {"name": "s"}]
    spec = {"volumes": volumes, "securityContext": {"runAsUser": 1000}}
    assert process.output(process.sh(script, volumeMounts=mounts), **spec) == "value"
