"""Claims, tmpfs and ownership. What needs root has another outcome without it."""

import os
from pathlib import Path

import pytest

from tests.support.space import status_of, waiting
from tests.support.waiting import until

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


def test_secrets_and_memory_are_on_a_tmpfs_where_the_runtime_can_see_one(host, is_root, request):
    host.space.create("secrets", "s", stringData={"key": "secret"})
    volumes = [
        {"name": "s", "secret": {"secretName": "s"}},
        {"name": "m", "emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}},
    ]
    script = (
        "cat /s/key; echo; head -c 2000000 /dev/zero 2>/dev/null >/m/f && echo fits || echo full"
    )
    host.run(host.idler(f"{script}; rm /m/f", **mounting("s", "m")), volumes=volumes)
    host.space.wait_ready()
    shown = until(lambda: len(words := host.logs().split()) == 2 and words, "its output")
    # The tests' Docker has a private mount namespace.
    in_memory = is_root and request.node.callspec.params["host"] != "dockerd"
    assert shown == ["secret", "full" if in_memory else "fits"]
    assert len(mounts_in(host.state)) == (3 if in_memory else 0)
    host.space.delete()
    until(lambda: not mounts_in(host.state), "the mounts to go")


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
