"""What the kind targets run, shown by stubs of their programs. tests/kind runs the real ones."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.agents import ROOT

GATEWAY = "172.18.0.1"
RECORD = 'echo "${0##*/} $*" >> calls'
STUBS = {
    "docker": f"{RECORD}\necho fc00::1\necho {GATEWAY}",
    "kind": RECORD,
    "kubectl": RECORD,
    "pip": RECORD,
    # It makes a virtual environment of stubs.
    "python": '[ "$2" != venv ] || { mkdir -p "$3"; ln -s "$PWD/stubs" "$3/bin"; }',
    "vknode": f'{RECORD}\nshift\nexec {sys.executable} show_settings.py "$@"',
}
SHOW_SETTINGS = """
import sys
from vknode import Settings
from vknode.cli.flags import FlagParser
settings = Settings(**FlagParser("run", "", Settings).read(sys.argv[1:]))
with open("calls", "a") as calls:
    print("settings", settings.node_name, settings.provider, *settings.node_ip, file=calls)
"""


@pytest.fixture
def make(tmp_path):
    """Runs make among the stubs, and returns a line for each call that they have had."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "show_settings.py").write_text(SHOW_SETTINGS)
    stubs = tmp_path / "stubs"
    stubs.mkdir()
    for name, script in STUBS.items():
        (stubs / name).write_text(f"#!/bin/sh\n{script}\n")
        (stubs / name).chmod(0o755)

    def make(*arguments):
        environment = {"PATH": f"{stubs}:{os.environ['PATH']}", "PYTHON": "python"}
        subprocess.run(["make", *arguments], cwd=tmp_path, env=environment, check=True)
        return (tmp_path / "calls").read_text().splitlines()

    return make


def starting(prefix, calls):
    return [call for call in calls if call.startswith(prefix)]


def test_every_command_names_the_kind_clusters_own_context(make):
    calls = starting(("kubectl ", "vknode "), make("kind-run", "kind-deploy"))
    own = "--kubeconfig=build/kind.kubeconfig --context=kind-vknode"
    assert len(calls) > 1
    assert [call for call in calls if own not in call] == []


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", f"vknode-host mock {GATEWAY}"),
        ("--node-ip=192.0.2.7", "vknode-host mock 192.0.2.7"),
        ("--node-name=laptop", f"laptop mock {GATEWAY}"),
        ("--provider=process", f"vknode-host process {GATEWAY}"),
        ("--node-name laptop --provider process --node-ip 192.0.2.7", "laptop process 192.0.2.7"),
    ],
)
def test_a_flag_in_args_replaces_the_default_of_kind_run(make, flags, expected):
    assert make("kind-run", f"ARGS={flags}")[-1] == f"settings {expected}"


def test_kind_run_installs_no_development_tools(make):
    (install,) = starting("pip install", make("kind-run"))
    assert install.endswith(" .[local]")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ([], []),
        (["KIND_IMAGE=node:2"], ["--image=node:2"]),
        (["KIND_CONFIG=workers.yaml"], ["--config=workers.yaml"]),
    ],
)
def test_a_new_cluster_has_the_image_and_the_config_that_are_named(make, variables, expected):
    (create,) = starting("kind create cluster", make("kind-up", *variables))
    assert starting(("--image", "--config"), create.split()) == expected
