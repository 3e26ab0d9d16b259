"""The built-in providers and the manual's examples pass the conformance suite."""

import os
import subprocess
import sys
import tempfile

import pytest

from docs.examples.jobs import Jobs
from docs.examples.tmux import Tmux
from tests.support.tools import tool_dir
from vknode import MockProvider
from vknode.providers.process import ProcessProvider
from vknode.testing import Conformance


class TestMock(Conformance):
    provider, runs_commands = MockProvider, False


class TestProcess(Conformance):
    provider, server_command = (
        ProcessProvider,
        f"{sys.executable} -m http.server -b 127.0.0.1 {{port}}",
    )

    @pytest.fixture(autouse=True)
    def _bubblewrap(self):
        self.config = {"bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
        self.config["visiblePaths"] = [sys.prefix, sys.base_prefix]


class TestJobs(Conformance):
    provider = Jobs


class TestTmux(Conformance):
    provider = Tmux

    @pytest.fixture(autouse=True)
    def _own_server(self, monkeypatch):
        monkeypatch.setenv("PATH", f"{tool_dir('tmux')}:{os.environ['PATH']}")
        with tempfile.TemporaryDirectory() as short:
            monkeypatch.setenv("TMUX_TMPDIR", short)
            yield
            subprocess.run(["tmux", "-L", "vknode", "kill-server"], capture_output=True)
