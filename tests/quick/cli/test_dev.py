import os
import re
import socket
from pathlib import Path

import psutil

from tests.support.agents import AgentProcess, processes_using, run_vknode
from vknode.dev.control_plane.binaries import PROGRAMS
from vknode.dev.control_plane.ports import reserve_port


def test_a_command_sees_a_ready_untainted_node_and_gives_the_exit_code(control_plane, tmp_path):
    script = "kubectl get nodes; kubectl get nodes -o jsonpath={..taints}; echo; echo $KUBECONFIG"
    home = {"HOME": str(tmp_path / "home")}
    arguments = ["--bin-dir", control_plane.bin_dir, "--", "sh", "-c", f"{script}; exit 7"]
    done = run_vknode("dev", *arguments, env=os.environ | home)
    assert done.returncode == 7, done.stderr
    assert re.search(r"^vknode +Ready ", done.stdout, re.M)
    assert "virtual-kubelet.io/provider" not in done.stdout
    directory = Path(done.stdout.splitlines()[-1]).parent
    assert (directory.exists(), processes_using(directory)) == (False, [])
    assert not (tmp_path / "home").exists()


def test_a_bin_dir_with_missing_programs_says_which(tmp_path):
    done = run_vknode("dev", "--bin-dir", tmp_path)
    assert (done.returncode, "missing etcd" in done.stderr) == (2, True)


def test_a_program_that_fails_is_quoted(tmp_path):
    for program in PROGRAMS:
        (tmp_path / program).write_text("#!/bin/sh\necho out of cheese; exit 3")
        (tmp_path / program).chmod(0o755)
    done = run_vknode("dev", "--bin-dir", tmp_path)
    assert (done.returncode, "out of cheese" in done.stderr) == (1, True)


def behind_proxy(port, cache):
    variables = {"XDG_CACHE_HOME": str(cache), "no_proxy": "", "NO_PROXY": ""}
    variables |= dict.fromkeys(["https_proxy", "HTTPS_PROXY"], f"http://127.0.0.1:{port}")
    return os.environ | variables


def test_a_failed_download_names_the_cause_and_the_way_out(tmp_path):
    done = run_vknode("dev", env=behind_proxy(reserve_port(), tmp_path))
    assert done.returncode == 1, done.stderr
    assert re.search("cannot fetch Kubernetes.*refused.*--bin-dir", done.stderr, re.S)
    assert list(tmp_path.glob("vknode/kubernetes-*")) == []


def test_a_download_that_hangs_runs_apart_and_ends_with_the_command(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(60)
        env = behind_proxy(mute.getsockname()[1], tmp_path)
        dev = AgentProcess({}, tmp_path / "log", "dev", env=env)
        try:
            with mute.accept()[0]:
                (download,) = psutil.Process(dev.pid).children()
                dev.terminate()
                assert dev.wait(timeout=10) == 0
                assert not download.is_running()
        finally:
            dev.kill()
    assert "Traceback" not in dev.output
