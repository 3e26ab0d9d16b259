"""The tier leaves nothing on the machine, even if it is killed."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.kind.lab import images
from tests.support.agents import ROOT
from tests.support.lab import kernel
from tests.support.waiting import has_ended, until

STARTER = """
import pathlib, signal, sys
from tests.support.lab.docker import docker_lab
with docker_lab(pathlib.Path(sys.argv[1])) as lab:
    lab("docker", "import", sys.argv[2], "system")
    lab("docker", "run", "--detach", "--privileged", "--volume=/var/vknode-lab-stray:/stray",
        "system", "/usr/bin/sleep", "600")
    print(*lab.cgroups, flush=True)
    signal.pause()
"""


def directories():
    return set(Path(tempfile.gettempdir()).glob("docker-lab-*"))


def test_a_lab_leaves_nothing_when_its_starter_is_killed(tmp_path):
    before = directories()
    command = [sys.executable, "-c", STARTER, tmp_path, images.system()]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as starter:
        try:
            cgroups = [Path(name) for name in starter.stdout.readline().split()]
            assert cgroups, "the lab did not start"
            processes = psutil.Process(starter.pid).children(recursive=True)
            assert ["/usr/bin/sleep", "600"] in [process.cmdline() for process in processes]
            assert all((cgroup / "docker").exists() for cgroup in cgroups)
            (directory,) = directories() - before
        finally:
            starter.kill()

    until(lambda: all(map(has_ended, processes)), "the lab's processes to end")
    leftovers = [directory, *cgroups, Path("/var/vknode-lab-stray")]
    assert [path for path in leftovers if path.exists()] == []


def test_a_cluster_changes_none_of_the_kernels_settings(machine, kernel_settings_before):
    machine.sh("make kind-up")
    assert kernel.current_settings() == kernel_settings_before
