"""Claims, tmpfs and ownership. What needs root has another outcome without it."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.shared.volumes import *  # noqa: F403
from tests.shared.volumes import mounting
from tests.support.engines import run
from tests.support.waiting import until


@contextmanager
def tmpfs(directory):
    directory.mkdir(parents=True, exist_ok=True)
    run("mount", "-t", "tmpfs", "tmpfs", directory)
    try:
        yield
    finally:
        subprocess.run(["umount", directory], capture_output=True)


@pytest.fixture
def submount(tmp_path):
    with tmpfs(directory := tmp_path / "data/in"):
        yield directory


def test_removal_deletes_nothing_through_a_mount_point(process):
    (kept := process.directory / "kept").mkdir()
    (kept / "file").touch()
    process.space.create("configmaps", "c", data={"key": "value"})
    volumes = [{"name": "v"}, {"name": "c", "configMap": {"name": "c"}}]
    process.run(process.idler("mkdir '/v/a b'", **mounting("v", "c")), volumes=volumes)
    (point,) = until(lambda: list(process.state.glob("pods/*/volumes/v/a b")), "the directory")
    run("mount", "--bind", kept, point)
    try:
        process.space.delete()
        process.space.wait_gone()
    finally:
        (point,) = process.state.glob("**/a b")
        run("umount", point)
    assert (kept / "file").exists()
    left = Path(process.agent.wait_logged("volumes.left_behind")["path"])
    assert [path.name for path in left.glob("volumes/*")] == ["v"]
    run("rm", "-r", left)


@pytest.mark.parametrize("fixture", ["process", "bridged"])
def test_recursive_read_only_reaches_the_mounts_in_a_volume(submount, request, fixture):
    host = request.getfixturevalue(fixture)  # a new Docker, which inherits the mount
    host.start(allowHostPath=True)
    shallow, deep = (
        {"name": "v", "mountPath": f"/{mode}", "readOnly": True, "recursiveReadOnly": mode}
        for mode in ("Disabled", "Enabled")
    )
    script = "touch /Disabled/in/file && ls /Enabled/in; touch /Enabled/in/file 2>&1; true"
    volumes = [{"name": "v", "hostPath": {"path": str(submount.parent)}}]
    shown = host.output(host.sh(script, volumeMounts=[shallow, deep]), volumes=volumes)
    assert (shown.split()[0], "Read-only" in shown) == ("file", True), shown


@pytest.mark.parametrize("host", ["podman"], indirect=True)
def test_a_later_mount_on_the_host_reaches_only_a_container_that_asks(host):
    host.start(allowHostPath=True)
    mounts = [
        {"name": "v", "mountPath": f"/{mode}", "mountPropagation": mode}
        for mode in ("None", "HostToContainer")
    ]
    with tmpfs(data := host.directory / "data"):
        run("mount", "--make-shared", data)
        volumes = [{"name": "v", "hostPath": {"path": str(data)}}]
        host.run(host.idler(volumeMounts=mounts), volumes=volumes)
        host.space.wait_ready()
        with tmpfs(data / "in"):
            (data / "in/file").touch()
            found = host.kubectl("exec", "p", "--", "sh", "-c", "echo /*/in/file").stdout
    assert found == b"/HostToContainer/in/file\n"
