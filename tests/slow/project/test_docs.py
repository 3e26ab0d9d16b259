"""The docs' commands print what the docs show. tests/slow/dev runs those of simulating.md."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from docs.examples.fake_farm import FakeFarm
from docs.examples.farm import Farm
from tests.support.agents import ROOT
from tests.support.api import edited
from tests.support.docs import block, transcript
from tests.support.releases import SECOND, file_of
from tests.support.space import container
from tests.support.tools import tool_dir
from tests.support.waiting import until


@pytest.fixture
def sh(tmp_path):
    """Runs a command in an empty directory, and returns its output."""
    directories = Path(sys.executable).parent, tool_dir("tmux"), tool_dir("openssl")
    path = os.pathsep.join([*map(str, directories), os.environ["PATH"]])

    def run(command):
        options = {"capture_output": True, "text": True, "timeout": 180}
        done = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=env, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with tempfile.TemporaryDirectory() as short:
        env = os.environ | {"PATH": path, "TMUX_TMPDIR": short, "KUBECACHEDIR": short}
        yield run
        run("tmux -L vknode kill-server || true")


@pytest.mark.parametrize("heading", ["Test without a cluster", "Write a provider"])
def test_the_readmes_commands_print_what_it_shows(sh, tmp_path, heading):
    (tmp_path / "instant.py").write_text(block("README.md", "Write a provider", "python"))
    command, output = transcript("README.md", heading)
    assert sh(command).splitlines()[-1] == output.splitlines()[-1]


@pytest.mark.parametrize("example", ["jobs:Jobs", "tmux:Tmux"])
@pytest.mark.parametrize(
    "read",
    [lambda path: (ROOT / path).read_text(), lambda path: file_of(SECOND, path)],
    ids=["new", "0.2.0"],
)
def test_the_tutorials_providers_run_its_job_as_do_the_last_releases(sh, tmp_path, example, read):
    file = f"{example.partition(':')[0]}.py"
    (tmp_path / file).write_text(read(f"docs/examples/{file}"))
    command, output = transcript("docs/providers.md", "A `Provider`: background jobs")
    assert sh(command.replace("jobs:Jobs", example)).split() == output.split()


def test_the_tutorials_http_provider_passes_its_conformance_test(sh):
    script = block("docs/providers.md", "A back end behind an HTTP API", "sh")
    output = sh(f"cd {shlex.quote(str(ROOT))}\n{script}")
    assert "14 passed" in output
    assert "observe says Gone for" in output


def test_the_tutorials_http_provider_runs_each_pod_once_though_its_list_lags(
    space, start_agent, tmp_path
):
    (tmp_path / "token").write_text("secret")
    with FakeFarm("secret", lag=4) as farm:
        config = {"url": farm.url, "tokenFile": tmp_path / "token", "namespaces": "*"}
        start_agent(Farm, provider_config=config)
        space.run(containers=[container(command=["true"])], restartPolicy="OnFailure")
        space.run("bare", restartPolicy="Never")
        space.wait_phase("Succeeded")
        assert "needs a command" in space.wait_phase("Failed", "bare")["status"]["message"]
        assert [name.rpartition("-")[2] for name in farm.jobs] == ["0"]
        assert space.api.node(space.name)["status"]["capacity"]["memory"] == "384Gi"
        space.clear()
        until(lambda: not farm.jobs, "the job to be removed")


def test_the_documented_certificate_is_enough_to_run_a_node(
    sh, control_plane, api, tmp_path, spawn_agent
):
    access = f"export KUBECONFIG={control_plane.kubeconfig} PATH={control_plane.bin_dir}:$PATH"
    sh(f"set -e; {access}\n{block('docs/security.md', 'Running as a node', 'sh')}")
    user = {"client-certificate": "farm.crt", "client-key": "farm.key"}
    kubeconfig = edited(control_plane.kubeconfig, tmp_path / "farm", user=user)
    agent = spawn_agent(kubeconfig=kubeconfig, node_name="farm")
    api.wait_ready("farm")
    agent.kill()
    api.delete("/api/v1/nodes/farm")
