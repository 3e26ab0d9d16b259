"""Exec and port-forward share one SSH connection and one `srun`, and reach only their own pod."""

import http.client
import json
import socket
from contextlib import ExitStack, closing, suppress

import psutil

from tests.support.api import condition
from tests.support.waiting import has_ended, until

PORT = 8080
"""The compute nodes have networks of their own, so no port is taken there."""


def serving(remote, page, **fields):
    """Returns a container that goes on even if it cannot listen."""
    script = f"echo {page} > /tmp/index.html; httpd -h /tmp -p {PORT}; echo tried"
    probe = {"httpGet": {"port": PORT}, "periodSeconds": 1}
    return remote.idler(script, readinessProbe=probe, **fields)


def page_at(port):
    """Returns what is served, or None if the connection breaks."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        with suppress(ConnectionError):
            server.request("GET", "/")
            return server.getresponse().read()
        return None


def echoed(remote, word):
    done = remote.kubectl("exec", "p", "--", "echo", word, timeout=30)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def kill(processes):
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    until(lambda: all(map(has_ended, processes)), "the processes to end")


def test_many_streams_share_one_login_and_one_srun(remote):
    calls = remote.directory / "calls"
    logins = remote.slurm.logins()
    remote.start(setup=remote.wrap("srun", f'echo srun >> {calls}; exec "$REAL" "$@"'))
    remote.run(serving(remote, "page"))
    remote.space.wait_ready()
    assert not calls.exists()
    (host,) = remote.job_files("*/host.json")
    assert json.loads(host.read_text())["node"] == remote.compute_node().name

    address = ("127.0.0.1", remote.forward(PORT))
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(24)]
        cats = [remote.begin("exec", "-i", "p", "--", "cat") for _ in range(12)]
        for number, cat in enumerate(cats):
            cat.stdin.write(b"%d\n" % number)
            cat.stdin.flush()
        for client in clients:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        for client in clients:
            assert client.makefile("rb").read().endswith(b"page\n")
        for number, cat in enumerate(cats):
            assert cat.communicate(timeout=60)[0] == b"%d\n" % number
    assert remote.slurm.logins() - logins == 1
    assert calls.read_text() == "srun\n"


def test_a_stream_that_nobody_reads_holds_up_no_other(remote):
    logins = remote.slurm.logins()
    remote.run(serving(remote, "page"))
    remote.space.wait_ready()
    node = remote.compute_node()
    unread = remote.begin("exec", "p", "--", "yes")
    (writer,) = until(lambda: node.processes("yes"), "the command")
    written = []

    def is_stuck():
        written.append(writer.io_counters().write_chars)
        return written[-1] > 2**16 and written[-20:] == [written[-1]] * 20

    until(is_stuck, "every buffer to fill", 60)
    assert echoed(remote, "other") == "other"
    assert page_at(remote.forward(PORT)) == b"page\n"
    assert remote.logs() == "tried\n"
    more = written[-1] + 2**20
    assert unread.stdout.read(more // 2 * 2) == b"y\n" * (more // 2)
    assert remote.slurm.logins() - logins == 1


def test_the_next_exec_works_after_srun_or_ssh_is_killed(remote):
    remote.run(remote.idler())
    remote.space.wait_ready()

    def cut_during_an_exec(find_victims):
        cat = remote.begin("exec", "-i", "p", "--", "cat")
        cat.stdin.write(b"open\n")
        cat.stdin.flush()
        assert cat.stdout.readline() == b"open\n"
        kill(find_victims())
        assert cat.wait(30) != 0

    def own_ssh():
        children = psutil.Process(remote.agent.pid).children()
        return [child for child in children if child.name() == "ssh"]

    cut_during_an_exec(lambda: remote.slurm.login.processes("srun"))
    assert echoed(remote, "first") == "first"
    cut_during_an_exec(own_ssh)
    assert echoed(remote, "second") == "second"


def test_a_pod_whose_port_is_taken_is_not_mistaken_for_its_neighbour(remote):
    remote.start(options={"nodelist": "c1"})
    remote.run(serving(remote, "first"), name="first")
    remote.space.wait_ready("first")
    remote.run(serving(remote, "second"), name="second")
    remote.space.wait_phase("Running", "second")
    until(lambda: "tried" in remote.logs(pod="second"), "its attempt to listen")
    assert "Address already in use" in remote.logs(pod="second")

    def has_been_probed(pod):
        failures = remote.space.events("Unhealthy")
        about_it = [event for event in failures if event["involvedObject"]["name"] == "second"]
        return about_it or condition(pod)["status"] == "True"

    remote.space.wait(has_been_probed, "a probe", "second")
    assert page_at(remote.forward(PORT, "second")) is None
    assert page_at(remote.forward(PORT, "first")) == b"first\n"
    assert condition(remote.space.pod("second"))["status"] == "False"


def test_a_suspended_job_is_not_ready_and_refuses_exec_at_once(remote):
    remote.run(remote.idler())
    remote.space.wait_ready()
    assert echoed(remote, "before") == "before"
    remote.slurm("scontrol", "suspend", remote.job())
    try:
        pod = remote.space.wait(lambda pod: condition(pod)["status"] == "False", "not Ready")
        assert "Suspended" in str(pod["status"])
        done = remote.kubectl("exec", "p", "--", "true", timeout=15)
        assert done.returncode != 0
        assert b"suspended" in done.stderr.lower()
    finally:
        remote.slurm("scontrol", "resume", remote.job())
    remote.space.wait_ready()
    assert echoed(remote, "after") == "after"
