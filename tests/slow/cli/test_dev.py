import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.agents import AgentProcess, processes_using, run_vknode
from tests.support.waiting import has_ended, until
from vknode.dev.control_plane.cluster_directory import ClusterDirectory


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_the_printed_lines_work_and_nothing_outlives_the_command(tmp_path, number, code):
    dev = AgentProcess({}, tmp_path / "log", "dev")
    try:
        until(lambda: "Ctrl-C" in dev.output, "the instructions", timeout=120)
        exports = "\n".join(re.findall(r"export .*", dev.output))
        script = f"{exports}\nkubectl --cache-dir={tmp_path} get nodes && echo $KUBECONFIG"
        shown = subprocess.check_output(["sh", "-c", script], text=True)
        assert "Ready" in shown
        directory = Path(shown.splitlines()[-1]).parent
        assert len(processes_using(directory)) >= 4
        dev.send_signal(number)
        assert dev.wait(timeout=10) == code
    finally:
        dev.kill()
    until(lambda: not directory.exists() and not processes_using(directory), "the clean-up")
    assert "Traceback" not in dev.output


def test_two_detached_clusters_run_side_by_side_until_each_is_stopped(tmp_path):
    one, two = tmp_path / "one", tmp_path / ("a long name " * 10)

    def kubectl(exports, arguments):
        script = f"{exports}\nkubectl --cache-dir={tmp_path} {arguments}"
        return subprocess.check_output(["sh", "-c", script], text=True).split()

    try:
        first = run_vknode("dev", "--cluster-dir", one, "--detach", "--nodes=3")
        second = run_vknode("dev", "--cluster-dir", two, "--detach")
        assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
        assert kubectl(first.stdout, "get nodes --no-headers").count("Ready") == 3
        merged = f"{second.stdout}\nKUBECONFIG=$KUBECONFIG:{one}/kubeconfig"
        assert kubectl(merged, "get nodes -oname") == ["node/vknode"]
        assert len(kubectl(merged, "--context=vknode-one get nodes -oname")) == 3

        again = run_vknode("dev", "--cluster-dir", one, "--detach")
        assert (again.returncode, "another `vknode dev` is using it" in again.stderr) == (1, True)

        kubectl(first.stdout, "create deployment web --image=web --replicas=6")
        kubectl(first.stdout, "rollout status deployment/web")
        assert run_vknode("dev", "--cluster-dir", one, "--stop").returncode == 0
        assert processes_using(one) == []
        assert kubectl(second.stdout, "get nodes -oname") == ["node/vknode"]

        # With fewer nodes, the others go, and their pods move.
        assert run_vknode("dev", "--cluster-dir", one, "--detach", "--nodes=1").returncode == 0
        assert kubectl(first.stdout, "get nodes -oname") == ["node/vknode-0"]
        running = "get pods -ojsonpath={..nodeName} --field-selector=status.phase=Running"
        until(lambda: kubectl(first.stdout, running) == ["vknode-0"] * 6, "the pods to move")
    finally:
        stops = [run_vknode("dev", "--cluster-dir", path, "--stop") for path in (one, two, one)]
    assert [stop.returncode for stop in stops] == [0, 0, 0]
    assert processes_using(tmp_path) == []


def test_stop_signals_no_process_that_has_got_the_id_of_a_crashed_cluster(tmp_path):
    ClusterDirectory(tmp_path).begin_run("1.34")
    with subprocess.Popen(["sleep", "60"]) as bystander:
        (tmp_path / "dev.pid").write_text(str(bystander.pid))
        assert run_vknode("dev", "--cluster-dir", tmp_path, "--stop").returncode == 0
        bystander.kill()
    assert bystander.returncode == -signal.SIGKILL


def test_a_command_that_is_stopped_cleans_up_in_its_cluster_and_leaves_nothing(tmp_path):
    script = f"""
        cd {tmp_path}
        clean_up() {{ kubectl run p --image=i; kubectl wait pod/p --for=condition=Ready > clean; }}
        trap 'clean_up; exit' TERM
        (trap '' TERM; sleep 600 & echo $! > stubborn)
        env -i sleep 600 & echo $! > unmarked
        echo started; wait
    """
    dev = AgentProcess({}, tmp_path / "log", "dev", ["--", "sh", "-c", script])
    try:
        until(lambda: "started" in dev.output, "the command", timeout=120)
        pids = [int((tmp_path / name).read_text()) for name in ("stubborn", "unmarked")]
        children = list(map(psutil.Process, pids))
        dev.terminate()
        assert dev.wait(timeout=30) == 130
    finally:
        dev.kill()
    assert "condition met" in (tmp_path / "clean").read_text()
    assert all(map(has_ended, children))


def test_a_version_that_the_platform_lacks_is_not_blamed_on_the_network(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = run_vknode("dev", "--kubernetes-version=1.99", env=env)
    assert done.returncode == 1
    assert re.search(r"conda-forge has no Kubernetes 1\.99 for \w+-\w+: choose", done.stderr)
    assert "network" not in done.stderr
