"""A user's machine: Docker, kind, kubectl and Helm, and a checkout in which nothing is built yet.

It is a Docker lab, so the tests' cluster and kubeconfig never meet those of whoever runs them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.kind.lab import images
from tests.kind.lab.wheels import wheels
from tests.support.agents import ROOT
from tests.support.deploy.chart import helm_program
from tests.support.engines import required
from tests.support.lab import docker, supervisor
from tests.support.tools import lab_binaries, tool_dir

CHECKOUT = supervisor.DIRECTORY / "checkout"
KUBECONFIG = CHECKOUT / "build/kind.kubeconfig"
OFF_LINK_ADDRESS = "10.77.0.1"
"""This address of the machine is not on kind's network, as a laptop's own is not."""

_NOT_CHECKED_OUT = (".*_cache", ".git", ".hypothesis", ".venv", "__pycache__", "build")


class Machine:
    def __init__(self, lab, logs):
        self.lab = lab
        self.logs = logs
        self._variables = {
            "KIND_CONFIG": Path(__file__).with_name("cluster.yaml"),
            "KIND_IMAGE": images.NODE,
            "PIP_FIND_LINKS": _host_wheels(),
            "PIP_NO_INDEX": "1",
            "PYTHON": sys.executable,
        }

    def sh(self, script):
        """Runs shell commands in the checkout until one fails, and returns their output."""
        return self.lab("sh", "-ec", script, cwd=CHECKOUT, variables=self._variables)

    def sh_on_kind(self, script):
        """Does the same as `sh`, for a user whose KUBECONFIG is the kind cluster's."""
        return self.sh(f"export KUBECONFIG={KUBECONFIG}\n{script}")

    @contextmanager
    def running(self, script):
        """Runs shell commands during a `with` block, and then presses Ctrl-C.

        The block is given a function that fails with their output if they have ended.
        """
        command = self.lab.entering("sh", "-ec", script, cwd=CHECKOUT, variables=self._variables)
        with tempfile.NamedTemporaryFile(dir=self.logs, suffix=".log", delete=False) as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)

        def check_running():
            assert process.poll() is None, f"{script} has ended:\n{Path(log.name).read_text()}"

        try:
            yield check_running
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
            process.wait(60)

    def kubectl(self, *arguments):
        return self.lab("kubectl", f"--kubeconfig={KUBECONFIG}", *arguments)

    def get(self, *arguments):
        """Returns what `kubectl get` finds, or None if there is no such object."""
        text = self.kubectl("get", "--ignore-not-found", "--output=json", *arguments)
        return json.loads(text) if text else None

    def items(self, *arguments):
        """Returns the objects that `kubectl get` lists."""
        return json.loads(self.kubectl("get", "--output=json", *arguments))["items"]


@contextmanager
def new_machine(logs, releases):
    """Yields a Machine that can build the image of this checkout, and of those in `releases`."""
    sources = [ROOT, *releases]
    _fetch(sources)
    programs = [_kind_directory(), helm_program().parent, lab_binaries()]
    with docker.docker_lab(logs, programs) as lab:
        lab("ip", "address", "add", f"{OFF_LINK_ADDRESS}/32", "dev", "lo")
        left_out = shutil.ignore_patterns(*_NOT_CHECKED_OUT)
        shutil.copytree(ROOT, lab.outside(CHECKOUT), ignore=left_out)
        with tempfile.TemporaryDirectory(dir=lab.outside("/run/tmp")) as scratch:
            images.import_node(lab, Path(scratch))
            images.import_base(lab, sources, Path(scratch))
        yield Machine(lab, logs)


def _fetch(sources):
    """Fills the cache with what the lab needs. The steps mostly wait, so they run together."""
    supervisor.check_machine()
    required("make", "make")
    steps = [
        images.system,
        images.node_programs,
        docker.search_path,
        lab_binaries,
        helm_program,
        _kind_directory,
        _host_wheels,
    ]
    with ThreadPoolExecutor(len(steps)) as pool:
        futures = [pool.submit(step) for step in steps]
        futures += [pool.submit(images.image_wheels, source) for source in sources]
    for future in futures:
        future.result()


def _kind_directory():
    return tool_dir("kubernetes-kind=0.31")


def _host_wheels():
    return wheels(ROOT, "local", sysconfig.get_python_version())
