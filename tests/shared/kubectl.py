"""Real kubectl, through the real API server."""

import hashlib
import json
import os
import pty
import random
import re
import signal
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest
from kubernetes_asyncio import client, config
from kubernetes_asyncio.stream import WsApiClient

from tests.support.agents import http_get
from tests.support.api import seconds
from tests.support.kubelet import samples
from tests.support.space import status_of
from tests.support.waiting import until

DIRECT = os.environ | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"}
SCRATCH = {"volumes": [{"name": "s", "emptyDir": {}}]}
IN_SCRATCH = {"workingDir": "/s", "volumeMounts": [{"name": "s", "mountPath": "/s"}]}


@pytest.fixture
def pod(host):
    host.run(host.idler(**IN_SCRATCH), **SCRATCH)
    host.space.wait_ready()


def sleepers(host):
    return [process for process in host.processes() if process.info["cmdline"] == ["sleep", "599"]]


def test_logs_with_every_option(host):
    script = """
        mkdir once 2>/dev/null && echo first run && exit 1
        echo old; sleep 3; printf 'a\\nb\\nc\\n'; until [ -e go ]; do sleep 0.1; done; echo end >&2
        until [ -e stop ]; do sleep 0.1; done; rm stop
    """
    host.run(host.sh(script, **IN_SCRATCH), restartPolicy="OnFailure", **SCRATCH)
    host.space.wait(lambda pod: status_of(pod).get("restartCount") == 1, "the second run")
    until(lambda: host.logs() == "old\na\nb\nc\n", "its lines")
    assert "old" not in host.logs("--since=2s")
    assert host.logs("--since=1h", "--limit-bytes=5") == "old\na"
    assert host.logs("--previous") == "first run\n"
    assert (host.logs("--tail=2"), host.logs("--tail=0")) == ("b\nc\n", "")
    stamps = re.findall(r"^(\S+T\S+)\.\d{9}Z \w+$", host.logs("--timestamps"), re.M)
    assert host.logs(f"--since-time={stamps[1]}Z") == "a\nb\nc\n"
    follow = host.begin("logs", "-f", "--tail=1", "p")
    assert follow.stdout.readline() == b"c\n"
    host.kubectl("exec", "p", "--", "touch", "go", "stop")
    assert (follow.communicate(timeout=30)[0], follow.returncode) == (b"end\n", 0)


def test_exec_with_input_separate_errors_and_an_exit_code(host, pod):
    for env in (None, DIRECT):
        script = "cat; echo oops >&2; exit 7"
        done = host.kubectl("exec", "-i", "p", "--", "sh", "-c", script, input=b"\0\xff\n", env=env)
        assert (done.returncode, done.stdout, done.stderr[:5]) == (7, b"\0\xff\n", b"oops\n")
    assert host.kubectl("exec", "p", "--", "echo", "x" * 50_000).stdout == b"x" * 50_000 + b"\n"
    assert host.kubectl("exec", "p", "--", "/nonexistent").returncode != 0


def test_a_terminal_is_resized_and_passes_on_ctrl_c(host, pod):
    master, slave = pty.openpty()
    termios.tcsetwinsize(master, (30, 100))
    os.set_blocking(master, False)
    script = "trap 'exit 9' INT; while true; do stty size; sleep 0.1; done"
    kubectl = host.begin("exec", "-it", "p", "--", "sh", "-c", script, stdin=slave, stdout=slave)
    with os.fdopen(master, "r+b", buffering=0) as terminal, os.fdopen(slave, "rb"):
        until(lambda: b"30 100" in (terminal.read(4096) or b""), "the first size")
        termios.tcsetwinsize(master, (40, 120))
        kubectl.send_signal(signal.SIGWINCH)
        until(lambda: b"40 120" in (terminal.read(4096) or b""), "the second size")
        terminal.write(b"\x03")
        assert kubectl.wait(30) == 9


def test_attach_joins_input_and_output(host):
    host.run(
        host.sh("while read l; do echo got $l; done; echo end", stdin=True, stdinOnce=True),
        restartPolicy="Never",
    )
    host.space.wait_ready()
    attach = host.begin("attach", "-i", "p")
    attach.stdin.write(b"one\n")
    attach.stdin.flush()
    assert attach.stdout.readline() == b"got one\n"
    attach.communicate(timeout=30)
    host.space.wait_phase("Succeeded")
    assert host.logs() == "got one\nend\n"


def test_cp_both_ways(host, pod):
    there, back = host.directory / "there", host.directory / "back"
    there.write_bytes(random.Random(1).randbytes(30_000_000))
    host.kubectl("cp", there, "p:/s/file", check=True)
    host.kubectl("cp", "p:/s/file", back, check=True, env=DIRECT)
    assert hashlib.sha256(back.read_bytes()).digest() == hashlib.sha256(there.read_bytes()).digest()


def test_port_forward_with_50_connections_at_once(host, port):
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    host.run(host.idler(f"seq 50000 > file; {host.serve(port)} &", readinessProbe=probe))
    host.space.wait_ready()
    forward = host.begin("port-forward", "--address=127.0.0.1", "p", f":{port}")
    local = int(re.search(rb":(\d+) ->", forward.stdout.readline())[1])
    with ThreadPoolExecutor(50) as threads:
        answers = set(threads.map(lambda _: http_get(local, "/file"), range(50)))
    assert answers == {(200, "".join(f"{n}\n" for n in range(1, 50001)))}


@pytest.mark.real_time
async def test_exec_over_websocket(host, pod, control_plane):
    settings = client.Configuration()
    await config.load_kube_config(str(control_plane.kubeconfig), client_configuration=settings)
    received = dict.fromkeys((1, 2, 3), b"")
    async with WsApiClient(settings) as api:
        connecting = await client.CoreV1Api(api).connect_get_namespaced_pod_exec(
            "p",
            host.space.name,
            command=["sh", "-c", "read l; echo $l; echo oops >&2; exit 7"],
            **dict.fromkeys(("stdin", "stdout", "stderr"), True),
            _preload_content=False,
        )
        async with connecting as socket:
            await socket.send_str("\0hello\n")
            async for message in socket:
                received[message.data[0]] += message.data[1:]
    assert (received[1], received[2]) == (b"hello\n", b"oops\n")
    assert json.loads(received[3])["details"]["causes"][0]["message"] == "7"


def test_a_client_that_leaves_ends_its_command(host, pod):
    with open("/dev/zero") as endless:  # noqa: PTH123
        for stdin in (None, endless):  # the second fills every buffer on the way
            flags = ["-i"] if stdin else []
            kubectl = host.begin("exec", *flags, "p", "--", "sleep", "599", stdin=stdin, env=DIRECT)
            until(lambda: sleepers(host), "the command")
            time.sleep(0.5)
            kubectl.kill()
            until(lambda: not sleepers(host), "its end")


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_an_agent_that_stops_makes_kubectl_fail(host, pod, how):
    commands = [host.begin("exec", "p", "--", "sleep", "599", env=env) for env in (None, DIRECT)]
    until(lambda: len(sleepers(host)) == 2, "the commands")
    getattr(host.agent, how)()
    for kubectl in commands:
        errors = kubectl.communicate(timeout=30)[1]
        assert kubectl.returncode == 1
        assert how == "kill" or b"agent is stopping" in errors
    host.agent.wait(10)


def check_a_gigabyte_to_a_slow_reader(host):
    """Check that it costs little memory and no renewal. Each tier picks its hosts for this."""
    agent = psutil.Process(host.start({"lease_renew_interval": "1s"}).pid)
    host.run(host.idler())
    host.space.wait_ready()
    before, most, total, renewals = agent.memory_info().rss, 0, 0, []
    kubectl = host.begin("exec", "p", "--", "head", "-c", str(10**9), "/dev/zero", env=DIRECT)
    while data := kubectl.stdout.read(10**7):
        time.sleep(2 if total == 0 else 0.02)
        total, most = total + len(data), max(most, agent.memory_info().rss)
        renewals.append(host.space.api.lease(host.space.name)["spec"]["renewTime"])
    assert (total, kubectl.wait(30)) == (10**9, 0)
    assert most - before < 30 * 2**20
    assert max(b - a for a, b in pairwise(map(seconds, renewals))) < 5


def test_usage_is_the_containers_own(host, kubelet):
    host.run(host.sh("while true; do :; done", "busy"), host.idler(name="idle"))
    host.space.wait_ready()

    def cpu(name):
        found = samples(kubelet(host.port).get("/metrics/resource")[1])
        return found["container_cpu_usage_seconds_total", name].value

    until(lambda: cpu("busy") > 0.5, "half a second of CPU")
    assert cpu("idle") < 0.3
