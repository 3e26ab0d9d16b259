"""What a kubelet accepts, although an engine would refuse it or do it another way."""

import json
import os
import re
import time

import pytest

from tests.support.agents import http_get
from tests.support.engines import BUSYBOX
from tests.support.kubelet import samples
from tests.support.podman import Podman
from tests.support.releases import SECOND, code_of
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until

SCRATCH = [{"name": "v", "emptyDir": {}}]
ODD_OUTPUT = r"head -c 40000 /dev/zero | tr '\0' x; printf '\ncaf\351\n'"
STAMP = "2030-01-01T00:00:00.000000000Z"
# Before the engine mounts a directory named `a`, this tells other pods so and gives them time.
SLOW_STARTS = """
import anyio, pathlib
from vknode.providers.docker.engine import Engine

async def call(self, method, path, *rest, call=Engine.call, **query):
    if path.endswith("/start"):
        for mount in (await call(self, "GET", path.removesuffix("start") + "json"))["Mounts"]:
            if mount["Source"].endswith("/a"):
                pathlib.Path(mount["Source"]).with_name("b").joinpath("starting").touch()
                await anyio.sleep(0.5)
    return await call(self, method, path, *rest, **query)

Engine.call = call
"""


def part(sub_path=""):
    return {"volumeMounts": [{"name": "v", "mountPath": "/v", "subPath": sub_path}]}


def past_events(engine, *flags):
    """Leaves out `--until`, at which podman stops even if it has not read all that is past."""
    now = "--stream=false" if isinstance(engine, Podman) else f"--until={time.time()}"
    return engine("events", now, *flags)


def past_actions(engine, selector):
    return past_events(engine, "--since=1", f"--filter={selector}", "--format={{.Status}}").split()


def page_through_port_forward(docker):
    probe = {"exec": {"command": ["wget", "-O-", "http://127.0.0.1/page"]}, "periodSeconds": 1}
    docker.run(docker.idler(f"echo served > page; {docker.serve(80)} &", readinessProbe=probe))
    docker.space.wait_ready()
    forward = docker.begin("port-forward", "--address=127.0.0.1", "p", ":80")
    return http_get(int(re.search(rb":(\d+) ->", forward.stdout.readline())[1]), "/page")


def test_containers_may_have_different_sub_paths_of_one_volume(docker):
    main = docker.idler("touch /v/mine", **part("data"))
    docker.run(main, docker.idler(name="metrics", **part("tmp")), volumes=SCRATCH)
    docker.space.wait_ready()
    assert docker.kubectl("exec", "p", "-c", "metrics", "--", "ls", "/v", check=True).stdout == b""


def test_a_writer_of_the_whole_volume_is_paused_only_while_a_sub_path_is_mounted(docker, engine):
    hook = {"postStart": {"exec": {"command": ["touch", "/v/hooked"]}}}
    whole = docker.idler(name="whole", restartPolicy="Always", lifecycle=hook, **part())
    docker.run(docker.idler(**part("a")), initContainers=[whole], volumes=SCRATCH)
    docker.space.wait_ready()
    listing = docker.kubectl("exec", "p", "-c", "whole", "--", "ls", "/v", check=True)
    assert listing.stdout.split() == [b"a", b"hooked"]
    actions = past_actions(engine, f"label=vknode/node={docker.space.name}")
    actions = [action for action in actions if action in ("start", "pause", "unpause")]
    assert actions[-3:] == ["pause", "start", "unpause"]


def test_a_writer_that_an_agent_left_paused_is_resumed(docker, engine):
    docker.run(docker.idler(**part()), docker.idler(name="other", **part("a")), volumes=SCRATCH)
    whole = status_of(docker.space.wait_ready(), "main")["containerID"].rpartition("/")[2]
    docker.agent.kill()
    engine("pause", whole)
    docker.start()
    until(lambda: engine("inspect", "--format={{.State.Status}}", whole) == "running\n", "it")


def test_a_sub_path_that_has_become_a_link_is_not_mounted_again(docker):
    swap = "until [ -e /v/a/ran ]; do sleep 0.1; done; mv /v/a /v/old; ln -s / /v/a"
    main = docker.sh("touch /v/ran; until [ -e /v/go ]; do sleep 0.1; done", **part("a"))
    whole = docker.idler(f"{swap}; touch /v/old/go", "whole", **part())
    docker.run(main, whole, volumes=SCRATCH)
    held = docker.space.wait(lambda pod: "subPath" in waiting(pod, "main").get("message", ""), "it")
    assert status_of(held, "main")["restartCount"] == 0


def test_no_other_pod_swaps_a_link_into_an_allowed_host_path(docker, engine):
    def on_host(path):
        return [{"name": "v", "hostPath": {"path": str(path), "type": "DirectoryOrCreate"}}]

    allowed, outside, hooks = (docker.directory / name for name in ("allowed", "outside", "hooks"))
    outside.mkdir()
    hooks.mkdir()
    (hooks / "sitecustomize.py").write_text(SLOW_STARTS)
    path = os.pathsep.join(filter(None, (str(hooks), os.environ.get("PYTHONPATH"))))
    docker.start(variables={"PYTHONPATH": path}, allowedHostPaths=[str(allowed)])
    swap = f"until [ -e /v/b/starting ]; do sleep 0.05; done; mv /v/a /v/old; ln -s {outside} /v/a"
    docker.run(docker.idler(swap, **part()), name="above", volumes=on_host(allowed))
    docker.run(docker.idler(**part()), name="beside", volumes=on_host(allowed / "b"))
    docker.space.wait_ready("above")
    beside = status_of(docker.space.wait_ready("beside"))["containerID"].rpartition("/")[2]
    docker.output(docker.sh("touch /v/file", **part()), volumes=on_host(allowed / "a"))
    until((allowed / "old").exists, "the other pod to be resumed")
    assert list(outside.iterdir()) == []
    assert "pause" not in past_actions(engine, f"container={beside}")


def test_port_forward_reaches_a_server_on_the_pods_loopback(docker):
    docker.start(network="none")
    assert page_through_port_forward(docker) == (200, "served\n")


def test_an_agent_that_may_not_enter_the_pods_network_forwards_through_a_relay(docker, engine):
    (hooks := docker.directory / "hooks").mkdir()
    drop_sys_admin = (
        "import ctypes, struct\n"
        "header, sets = struct.pack('II', 0x20080522, 0), ctypes.create_string_buffer(24)\n"
        "ctypes.CDLL(None).capget(header, sets)\n"
        "sets[2] = sets.raw[2] & ~(1 << 5)\n"  # the effective set's bit 21
        "assert ctypes.CDLL(None).capset(header, sets) == 0\n"
    )
    (hooks / "sitecustomize.py").write_text(drop_sys_admin)
    path = os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))
    docker.start(variables={"PYTHONPATH": path}, network="none", relayImage=BUSYBOX)
    began = int(time.time())
    assert page_through_port_forward(docker) == (200, "served\n")
    relays = "--filter=label=vknode/relay-of"
    until(lambda: not engine("ps", "--all", "--quiet", relays), "the relay to go")
    assert "vknode/relay-of" in past_events(engine, f"--since={began}")


def test_another_users_directory_is_measured_and_removed_by_an_agent_that_cannot_read_it(docker):
    hooks = docker.directory / "hooks"
    hooks.mkdir()
    lose_power_over_files = (
        "from vknode.host.shim import linux\n"
        "kept = set(range(64)) - {0, 1, 2, 3}\n"  # CHOWN, DAC_OVERRIDE, DAC_READ_SEARCH and FOWNER
        "linux.limit_capabilities(kept)\n"
        "linux.drop_capabilities(kept)\n"
    )
    (hooks / "sitecustomize.py").write_text(lose_power_over_files)
    path = os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))
    docker.start(variables={"PYTHONPATH": path}, relayImage=BUSYBOX)
    script = "mkdir -m 700 /v/own; head -c 5000000 /dev/zero > /v/own/big"
    mounts = [{"name": "v", "mountPath": "/v"}]
    docker.run(
        docker.idler(script, volumeMounts=mounts, securityContext={"runAsUser": 1000}),
        volumes=[{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}],
    )
    assert docker.space.wait_phase("Failed", timeout=90)["status"]["reason"] == "Evicted"
    docker.space.delete()
    docker.space.wait_gone()
    until(lambda: not list(docker.state.glob("*/*")), "the pod's files to go")
    assert not docker.agent.logged("volumes.left_behind")


def test_a_host_path_may_hold_the_engines_own_directory(docker, engine):
    docker.start(allowHostPath=True)
    mounts = [{"name": "v", "mountPath": "/host", "readOnly": True}]
    main = docker.sh(f"ls /host{engine.socket}", volumeMounts=mounts)
    shown = docker.output(main, volumes=[{"name": "v", "hostPath": {"path": "/"}}])
    assert shown == f"/host{engine.socket}\n"


def test_a_memory_limit_below_the_engines_least_runs(docker):
    assert docker.output(docker.sh("echo ran", resources={"limits": {"memory": "5Mi"}})) == "ran\n"


@pytest.mark.parametrize("engine", ["dockerd"], indirect=True)
def test_a_pods_memory_limit_holds_for_the_sum_of_its_containers(docker):
    def holding(size, name):
        return docker.idler(f"dd if=/dev/zero bs={size} count=1 | sleep 600 &", name)

    limit = {"limits": {"memory": "64Mi"}}
    docker.run(holding("30M", "a"), holding("50M", "b"), resources=limit, restartPolicy="Never")
    pod = docker.space.wait(lambda pod: terminated(pod, "b"), "the larger one's end")
    assert terminated(pod, "b")["reason"] == "OOMKilled"
    assert not terminated(pod, "a")


def test_logs_keep_long_lines_and_any_bytes(docker):
    script = f"{ODD_OUTPUT}; echo at {STAMP} exactly; sleep 1"
    docker.run(docker.sh(script), docker.sh(script, "terminal", tty=True), restartPolicy="Never")
    docker.space.wait_phase("Succeeded")
    for name in ("main", "terminal"):
        log = docker.kubectl("logs", "p", "-c", name).stdout
        assert log == b"x" * 40_000 + b"\ncaf\xe9\nat %s exactly\n" % STAMP.encode()


def test_a_log_is_rotated(docker):
    docker.start(logSize="100KiB", logFiles=2)
    lines = docker.output(docker.sh("seq -w 1 20000 | sed 's/$/ is a line of the log/'"))
    assert lines.endswith("20000 is a line of the log\n")
    assert len(lines) < 200 * 1024


@pytest.mark.parametrize("engine", ["dockerd"], indirect=True)
def test_by_default_the_engine_keeps_five_files_of_10_mib(docker, engine):
    docker.run(docker.sh("head -c 70000000 /dev/zero | tr '\\0' x"), restartPolicy="Never")
    docker.space.wait_phase("Succeeded", timeout=120)
    files = engine.directory.glob("data/containers/*/**/*.log*")
    assert 40 * 2**20 < sum(path.stat().st_size for path in files) < 51 * 2**20


@pytest.mark.parametrize("engine", ["dockerd"], indirect=True)
def test_a_container_of_the_second_release_is_adopted_with_its_log(docker):
    docker.start(variables=code_of(SECOND))
    docker.run(docker.idler("echo plain"), docker.idler("echo typed", "terminal", tty=True))
    before = docker.space.wait_ready()["status"]["containerStatuses"]
    docker.agent.terminate()
    docker.agent.wait(30)
    docker.start()
    until(lambda: docker.kubectl("logs", "p", "-c", "main").stdout == b"plain\n", "the log")
    assert docker.logs("-c", "terminal") == "typed\n"
    assert docker.space.pod()["status"]["containerStatuses"] == before


def test_the_working_set_leaves_out_the_page_cache(docker, kubelet):
    fill = "dd if=/dev/zero of=/v/file bs=1M count=40 conv=fsync 2> /dev/null; echo written"
    docker.run(docker.idler(fill, **part()), volumes=SCRATCH)
    docker.space.wait_ready()
    until(docker.logs, "the file")
    found = samples(kubelet(docker.port).get("/metrics/resource")[1])
    assert 1 < found["container_memory_working_set_bytes", "main"].value < 20 * 2**20


def test_a_limit_that_the_engine_drops_causes_a_warning(without_memory_cgroup):
    docker = without_memory_cgroup
    limited = {"resources": {"limits": {"memory": "64Mi"}}}
    docker.run(docker.idler(**limited))
    docker.space.wait_ready()

    def warnings():
        return " ".join(event["message"] for event in docker.space.events("EngineWarning"))

    until(lambda: "memory limit" in warnings(), "the Warning")


@pytest.mark.parametrize("engine", ["dockerd"], indirect=True)
def test_the_engine_is_that_of_the_current_docker_context(docker, engine):
    settings = docker.directory / "docker"
    engine(
        f"--config={settings}",
        "context",
        "create",
        "ours",
        f"--docker=host={engine.config['host']}",
    )
    (settings / "config.json").write_text(json.dumps({"currentContext": "ours"}))
    docker.start(variables={"DOCKER_CONFIG": str(settings), "DOCKER_HOST": ""}, host="")
    assert docker.output(docker.sh("echo ran")) == "ran\n"


def test_a_link_to_a_deeper_path_pauses_the_writers_of_other_parts(docker, engine):
    link = docker.sh("mkdir -p /v/trees/one; ln -s trees/one /v/current", "link", **part())
    writer = docker.idler(name="writer", restartPolicy="Always", **part("trees"))
    docker.run(docker.idler(**part("current")), initContainers=[link, writer], volumes=SCRATCH)
    paused = status_of(docker.space.wait_ready(), "writer")["containerID"].rpartition("/")[2]
    until(lambda: "pause" in past_actions(engine, f"container={paused}"), "the engine's pause")
