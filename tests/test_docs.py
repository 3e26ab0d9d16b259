"""The docs' links, and their commands. tests/dev runs those of simulating.md."""

import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.support.agents import ROOT
from tests.support.api import edited
from tests.support.docs import block, blocks, transcript
from tests.support.releases import shown
from tests.support.tools import tool_dir
from vknode import Settings
from vknode.cli.flags import FlagParser
from vknode.dev.settings import DevSettings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name})" not in PAGES[0].read_text()
    ] == []


def test_the_tutorial_quotes_its_example_as_it_is():
    quotes = blocks("docs/providers.md", "A `Provider`: background jobs", "python")
    example = (ROOT / "docs/examples/jobs.py").read_text()
    assert [textwrap.indent(quote, "    ") in example for quote in quotes] == [True] * 4


def test_every_vknode_command_has_only_real_flags():
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"^(?:\$ )?vknode (run|dev|doctor) (.*?)(?: -- .*)?$", text, re.M)
    assert len(commands) > 10
    for command, flags in commands:
        model = DevSettings if command == "dev" else Settings
        assert FlagParser(command, "", model).read(flags.split())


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


@pytest.mark.slow
@pytest.mark.parametrize("heading", ["Test without a cluster", "Write a provider"])
def test_the_readmes_commands_print_what_it_shows(sh, tmp_path, heading):
    (tmp_path / "instant.py").write_text(block("README.md", "Write a provider", "python"))
    command, output = transcript("README.md", heading)
    assert sh(command).splitlines()[-1] == output.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["jobs:Jobs", "tmux:Tmux"])
@pytest.mark.parametrize(
    "read", [lambda path: (ROOT / path).read_text(), shown], ids=["new", "old"]
)
def test_the_tutorials_providers_run_its_job_as_do_the_first_releases(sh, tmp_path, example, read):
    file = f"{example.partition(':')[0]}.py"
    (tmp_path / file).write_text(read(f"docs/examples/{file}"))
    command, output = transcript("docs/providers.md", "A `Provider`: background jobs")
    assert sh(command.replace("jobs:Jobs", example)).split() == output.split()


@pytest.mark.slow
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
