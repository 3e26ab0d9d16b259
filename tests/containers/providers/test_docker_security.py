import json

import pytest

from tests.support.engines import run
from tests.support.space import status_of, waiting
from tests.support.waiting import until

SECCOMP = "grep Seccomp: /proc/1/status"


def outputs(docker, *containers, **spec):
    docker.run(*containers, restartPolicy="Never", **spec)
    docker.space.wait_phase("Succeeded")
    return [docker.logs("-c", container["name"]).split() for container in containers]


def profile(kind, **more):
    return {"securityContext": {"seccompProfile": {"type": kind, **more}}}


@pytest.mark.parametrize(("config", "mode"), [({}, "2"), ({"seccompDefault": False}, "0")])
def test_each_seccomp_type_holds(docker, config, mode):
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    file = docker.directory / "no-mkdir.json"
    file.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
    docker.start(allowPrivileged=True, seccompProfileRoot=str(file.parent), **config)
    local = profile("Localhost", localhostProfile=file.name)
    assert outputs(
        docker,
        docker.sh(SECCOMP, "unset"),
        docker.sh(SECCOMP, "default", **profile("RuntimeDefault")),
        docker.sh(SECCOMP, "unconfined", **profile("Unconfined")),
        docker.sh("mkdir /tmp/d 2>/dev/null || echo denied", "local", **local),
    ) == [["Seccomp:", mode], ["Seccomp:", "2"], ["Seccomp:", "0"], ["denied"]]
    docker.run(docker.idler(**profile("Localhost", localhostProfile="absent")), name="absent")
    assert (
        "absent" in waiting(docker.space.wait_reason("CreateContainerError", "absent"))["message"]
    )


def test_sysctls_masks_and_a_drop_of_what_is_also_added(docker):
    docker.start(network="none", allowedCapabilities="CHOWN")
    sysctls = {"net/ipv4/tcp_fin_timeout": "17", "kernel.shm_rmid_forced": "1"}
    both = {"capabilities": {"add": ["CHOWN"], "drop": ["CHOWN"]}}
    values, masked, capabilities = outputs(
        docker,
        docker.sh("cd /proc/sys; cat net/ipv4/tcp_fin_timeout kernel/shm_rmid_forced", "sysctls"),
        docker.sh("cat /proc/interrupts /proc/keys", "masked"),
        docker.sh("grep CapEff /proc/1/status", "capabilities", securityContext=both),
        securityContext={"sysctls": [{"name": k, "value": v} for k, v in sysctls.items()]},
    )
    assert (values, masked, int(capabilities[1], 16) & 1) == (["17", "1"], [], 0)


def test_selinux_options_reach_the_engine(docker, engine):
    docker.run(docker.idler(), securityContext={"seLinuxOptions": {"level": "s0:c1,c2"}})
    docker.space.wait_ready()
    options = engine("inspect", "--format={{.HostConfig.SecurityOpt}}", *docker.containers())
    assert ["level:s0:c1,c2" in line for line in options.splitlines()] == [True, True]


@pytest.mark.parametrize(
    ("security", "groups"),
    [
        ({"runAsGroup": 7}, ["7", "5", "60"]),
        ({"runAsGroup": 7, "supplementalGroupsPolicy": "Strict"}, ["7", "5"]),
        ({"supplementalGroupsPolicy": "Strict"}, ["50", "5"]),
    ],
)
def test_the_policy_decides_whether_the_images_groups_count(docker, engine, security, groups):
    (etc := docker.directory / "image/etc").mkdir(parents=True)
    (etc / "passwd").write_text("app:x:1000:50::/:/bin/sh\n")
    (etc / "group").write_text("app:x:50:\nstaff:x:60:other,app\nnot-ours:x:70:apple\n")
    archive = docker.directory / "image.tar"
    run("cp", engine.directory / "busybox.tar", archive)
    run("tar", "-C", etc.parent, "-rf", archive, "./etc")
    main = docker.sh("id -G", image=engine.import_image("localhost/accounts:1", archive))
    security = {"runAsUser": 1000, "supplementalGroups": [5], **security}
    assert outputs(docker, main, securityContext=security) == [groups]
    assert "accounts" not in engine("ps", "--all", "--format={{.Names}}")


def test_a_container_without_limits_has_the_pods(docker):
    script = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null; true"
    own = docker.sh(script, "own", resources={"limits": {"memory": "32Mi"}})
    shown = outputs(docker, docker.sh(script), own, resources={"limits": {"memory": "64Mi"}})
    assert shown == [[str(64 * 2**20)], [str(32 * 2**20)]]


def test_a_best_effort_container_is_the_first_to_be_killed_for_memory(docker):
    assert docker.output(docker.sh("cat /proc/1/oom_score_adj")) == "1000\n"


def test_a_debugger_sees_the_processes_of_its_target(docker):
    docker.run(docker.idler(": the target"))
    assert "sha256:" in status_of(docker.space.wait_ready())["imageID"]
    debug = ("debug", "p", f"--image={docker.image}", "--target=main", "--container=debugger")
    docker.kubectl(*debug, "--", "cat", "/proc/1/cmdline", check=True)
    until(lambda: b"the target" in docker.kubectl("logs", "p", "-c", "debugger").stdout, "its log")
    docker.space.delete()
    docker.space.wait_gone()
