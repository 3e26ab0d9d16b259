"""The examples of docs/simulating.md, run as a reader would run them."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support import docs
from tests.support.agents import ROOT, VKNODE
from tests.support.api import Api
from tests.support.tools import tool_dir
from tests.support.waiting import until

PAGE = (ROOT / "docs" / "simulating.md").read_text()


def blocks(heading, language="sh"):
    return docs.blocks("docs/simulating.md", heading, language)


def save_files(directory):
    """A block that begins with a file's name as a comment is that file."""
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", PAGE, re.S):
        (directory / name).write_text(text)


class Dev:
    """`vknode dev` in one terminal, and commands in another. `enter` runs both on another host."""

    def __init__(self, command, directory, enter=()):
        self._enter = enter
        self._directory, self._log = directory, directory / "dev.log"
        tools = [tool_dir("kubernetes-helm"), Path(sys.executable).parent]
        if sys.platform == "linux":
            tools.append(tool_dir("bubblewrap"))
        self._env = os.environ | {
            "PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]]),
            "KUBECACHEDIR": str(directory / "kubectl"),
            **{
                f"HELM_{kind}_HOME": str(directory / "helm") for kind in ("CACHE", "CONFIG", "DATA")
            },
        }
        program, *arguments = shlex.split(command)
        assert program == "vknode"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*enter, VKNODE, *arguments], stdout=log, stderr=log, cwd=directory, env=self._env
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait_ready(self):
        until(lambda: "Ctrl-C" in self.output or self.process.poll() is not None, "dev", 120)
        assert self.process.poll() is None, self.output
        self._exports = "\n".join(re.findall(r"export .*", self.output))
        self.kubeconfig = Path(self.sh("echo $KUBECONFIG").strip())
        self.api = Api(self.kubeconfig)

    def _run(self, script, stdin=""):
        command = [*self._enter, "bash", "-eo", "pipefail", "-c", f"{self._exports}\n{script}"]
        options = {"capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(command, input=stdin, cwd=ROOT, env=self._env, **options)

    def kubectl(self, *arguments, stdin=""):
        done = self._run(shlex.join(["kubectl", *arguments]), stdin)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout

    def sh(self, script):
        done = self._run(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def items(self, path):
        return self.api.get(path)["items"]


@contextmanager
def running(command, directory, enter=()):
    save_files(directory)
    dev = Dev(command, directory, enter)
    try:
        dev.wait_ready()
        yield dev
    finally:
        dev.process.terminate()
        dev.process.wait(timeout=30)
        print(dev.output[-5000:])
    assert "Traceback" not in dev.output
    assert "task.crashed" not in dev.output
