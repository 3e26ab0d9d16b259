"""A lab leaves nothing behind, even if whatever started it is killed."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.kubelet.lab import layout, programs
from tests.kubelet.lab.supervisor import cgroups, exclusive
from tests.support.agents import ROOT
from tests.support.waiting import has_ended, until

STARTER = """
import pathlib, sys
from tests.kubelet.lab.supervisor import supervised
with supervised(["sh", "-ec", sys.argv[1]], pathlib.Path(sys.argv[2]), int(sys.argv[3])) as lab:
    lab.wait()
"""


def test_a_lab_leaves_nothing_when_its_starter_is_killed(tmp_path):
    programs.prepare()
    cgroup, stray = cgroups()[0] / "child", Path("/var/vknode-lab-stray")
    litter = f"""
        mkdir -p {cgroup} {layout.ROOT}/mounted
        mount -t tmpfs tmpfs {layout.ROOT}/mounted
        touch {stray}
        setsid sleep 600 &
        echo $! > {cgroup}/cgroup.procs
        touch {layout.LOGS}/ready
        wait
    """

    def directories():
        return set(Path(tempfile.gettempdir()).glob("kubelet-lab-*"))

    with exclusive() as lock:
        before = directories()
        command = [sys.executable, "-c", STARTER, litter, tmp_path, str(lock)]
        with subprocess.Popen(command, cwd=ROOT, pass_fds=[lock]) as starter:
            try:
                until((tmp_path / "ready").exists, "the lab to start")
                processes = psutil.Process(starter.pid).children(recursive=True)
                assert directories() - before
            finally:
                starter.kill()

        until(lambda: all(map(has_ended, processes)), "the lab's processes to end")
        assert directories() == before
        assert [path for path in (*cgroups(), stray) if path.exists()] == []
