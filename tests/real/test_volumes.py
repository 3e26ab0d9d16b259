"""Claims, tmpfs and ownership. What needs root has another outcome without it."""

import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.engines import run
from tests.support.space import status_of, waiting
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.providers.process import ProcessProvider

pytestmark = pytest.mark.slow

TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
# Kubernetes often binds a claim only at its next pass, 15 s later. The pod's back-off adds to that.
BINDING_TIMEOUT = 90
REQUEST = {
    "accessModes": ["ReadWriteOnce"],
    "storageClassName": "",
    "resources": {"requests": {"storage": "1Mi"}},
}


def mounting(*names, **more):
    return {"volumeMounts": [{"name": name, "mountPath": f"/{name}", **more} for name in names]}


def claim(name="c", **more):
    return {"name": "v", "persistentVolumeClaim": {"claimName": name, **more}}


def failed_mount(host, words, timeout=30):
    def said():
        return any(words in event["message"] for event in host.space.events("FailedMount"))

    until(said, f"a FailedMount Event with {words!r}", timeout)


def mounts_in(directory):
    return [
        line for line in Path("/proc/mounts").read_text().splitlines() if f"{directory}/" in line
    ]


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


@pytest.fixture
def persistent_volume(api, space):
    """Call it to make the one volume of a test, on a node."""

    def create(node=space.name, **source):
        term = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}
        spec = {
            "capacity": {"storage": "1Mi"},
            "accessModes": REQUEST["accessModes"],
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [term]}]}},
        }
        body = {"metadata": {"name": space.name}, "spec": spec | source}
        api.create("/api/v1/persistentvolumes", body)
        return REQUEST | {"volumeName": space.name}

    yield create
    api.delete(f"/api/v1/persistentvolumes/{space.name}")


def test_a_claim_waits_to_be_bound_and_needs_the_guard_of_host_paths(host, persistent_volume):
    data, space = host.directory / "data", host.space
    spec = persistent_volume(hostPath={"path": str(data), "type": "DirectoryOrCreate"})
    main = host.sh("echo kept > /v/file", **mounting("v"))
    host.run(main, volumes=[claim()], restartPolicy="Never")
    failed_mount(host, "persistentVolumeClaim")
    space.create("persistentvolumeclaims", "c", spec=spec)
    pod = space.wait(
        lambda pod: waiting(pod).get("reason") == "Refused", "a refusal", timeout=BINDING_TIMEOUT
    )
    assert "`allowHostPath`" in waiting(pod)["message"]
    assert not data.exists()
    host.agent.kill()
    host.start(allowHostPath=True)
    space.wait_phase("Succeeded")
    space.delete()
    space.wait_gone()
    reader = host.sh("cat /v/file; touch /v/file 2>/dev/null || echo sealed", **mounting("v"))
    assert host.output(reader, volumes=[claim(readOnly=True)]) == "kept\nsealed\n"


def test_a_debugger_cannot_bring_in_a_claim_that_the_guards_refuse(process, persistent_volume):
    data, space = process.directory / "data", process.space
    space.create(
        "persistentvolumeclaims", "c", spec=persistent_volume(hostPath={"path": str(data)})
    )
    process.start({"full_resync_period": "300ms"})
    process.run(process.idler(), volumes=[claim()])
    space.wait_ready()
    debugger = {"spec": {"ephemeralContainers": [process.sh("true", "debugger", **mounting("v"))]}}
    space.api.patch(f"{space.path('pods', 'p')}/ephemeralcontainers", debugger)
    until(lambda: space.events("Refused"), "a refusal", timeout=BINDING_TIMEOUT)
    time.sleep(1)  # for some updates of the pod's volumes
    assert not data.exists()


def test_an_ephemeral_claim_gets_a_local_volume_with_the_fs_group(host, persistent_volume, is_root):
    (data := host.directory / "data").mkdir()
    (data / "old").touch(0o600)
    (outside := host.directory / "outside").touch(0o600)
    (data / "link").symlink_to(outside)
    template = {"spec": persistent_volume(local={"path": str(data)})}
    host.start(allowHostPath=True)
    group = 4321 if is_root else os.getegid()
    shown = host.output(
        host.sh("stat -c '%a %g' /v/old", **mounting("v")),
        volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": template}}],
        securityContext={"fsGroup": group},
        timeout=BINDING_TIMEOUT,
    )
    assert (shown, outside.stat().st_mode & 0o777) == (f"660 {group}\n", 0o600)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"nfs": {"server": "example.invalid", "path": "/"}}, "neither hostPath nor local"),
        ({"local": {"path": "/nonexistent"}}, "not of type Directory"),
        ({"local": {"path": "/nonexistent"}, "node": "other"}, "nodeAffinity"),
    ],
)
def test_a_claim_that_cannot_be_mounted_says_why(process, persistent_volume, source, words):
    process.space.create("persistentvolumeclaims", "c", spec=persistent_volume(**source))
    process.start(allowHostPath=True)
    process.run(process.idler(**mounting("v")), volumes=[claim()])
    failed_mount(process, words, BINDING_TIMEOUT)


def test_nothing_starts_until_every_mounted_volume_is_ready(host):
    file = host.directory / "file"
    volumes = [
        {"name": "v", "hostPath": {"path": str(file), "type": "File"}},
        {"name": "late", "configMap": {"name": "late"}},
        {"name": "unmounted", "secret": {"secretName": "absent"}},
    ]
    host.start(allowHostPath=True)
    init = host.sh("true", "init")
    host.run(host.idler(**mounting("v", "late")), initContainers=[init], volumes=volumes)
    failed_mount(host, 'configMap "late" not found')
    host.space.create("configmaps", "late")
    failed_mount(host, "not of type File")
    assert "waiting" in status_of(host.space.pod(), "init")["state"]
    file.touch()
    host.space.wait_ready()


def test_a_sub_path_expr_waits_for_its_variable(process):
    team = {
        "name": "TEAM",
        "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['team']"}},
    }
    main = process.idler(env=[team], **mounting("v", subPathExpr="$(TEAM)"))
    process.run(main, volumes=[{"name": "v"}])
    space = process.space
    assert "TEAM" in waiting(space.wait_reason("CreateContainerConfigError"))["message"]
    space.api.patch(space.path("pods", "p"), {"metadata": {"annotations": {"team": "a"}}})
    space.wait_ready()
    assert list(process.state.glob("pods/*/volumes/v/a"))


def test_secrets_and_memory_are_on_a_tmpfs_where_the_runtime_can_see_one(host, is_root, request):
    host.space.create("secrets", "s", stringData={"key": "secret"})
    volumes = [
        {"name": "s", "secret": {"secretName": "s"}},
        {"name": "m", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
    ]
    script = (
        "cat /s/key; echo; head -c 2000000 /dev/zero 2>/dev/null >/m/f && echo fits || echo full"
    )
    shown = host.output(host.sh(script, **mounting("s", "m")), volumes=volumes)
    # The tests' Docker has a private mount namespace.
    in_memory = is_root and request.node.callspec.params["host"] != "dockerd"
    assert shown.split() == ["secret", "full" if in_memory else "fits"]
    assert len(mounts_in(host.state)) == (3 if in_memory else 0)
    host.space.delete()
    until(lambda: not mounts_in(host.state), "the mounts to go")


def test_volumes_that_are_on_disk_stay_there_under_a_later_agent(process, start_agent, monkeypatch):
    space = process.space
    space.create("secrets", "s", stringData={"key": "old"})
    monkeypatch.setattr(ProcessProvider, "mounter_pid", None)
    config = {"namespaces": "*", "bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
    first = start_agent(ProcessProvider, provider_config=config, state_dir=process.state)
    main = process.idler(**mounting("s"))
    space.run(containers=[main], volumes=[{"name": "s", "secret": {"secretName": "s"}}])
    space.wait_ready()
    first.stop()
    space.api.patch(space.path("secrets", "s"), {"stringData": {"key": "new"}})
    process.start()
    until(lambda: process.kubectl("exec", "p", "--", "cat", "/s/key").stdout == b"new", "the edit")
    assert not mounts_in(process.state)


def test_a_token_is_private_to_the_pods_user_or_group(host, is_root):
    user = 54321 if is_root else os.geteuid()
    group = 4321 if is_root else os.getegid()
    look = host.sh(f"stat -Lc '%a %u' {TOKEN} && cat {TOKEN} > /dev/null")
    for name, security, expected in (
        ("user", {"runAsUser": user}, f"600 {user}"),
        ("group", {"fsGroup": group}, f"640 {os.geteuid()}"),
        ("anyone", {}, f"644 {os.geteuid()}"),
    ):
        host.run(look, name=name, securityContext=security, restartPolicy="Never")
        host.space.wait_phase("Succeeded", name)
        assert host.logs(pod=name).strip() == expected


@pytest.mark.containers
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


@pytest.mark.containers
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


@pytest.mark.containers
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
