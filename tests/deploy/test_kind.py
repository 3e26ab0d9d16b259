"""The kind targets, as make would run them. kind itself is not run."""

import re
import subprocess

from tests.support.agents import ROOT


def test_every_command_names_the_kind_clusters_own_context():
    command = ["make", "--dry-run", "kind-run", "kind-deploy"]
    script = subprocess.check_output(command, cwd=ROOT, text=True)
    calls = re.findall(r"^(?:kubectl|\S*vknode run) .*", script, re.M)
    own = "--kubeconfig=build/kind.kubeconfig --context=kind-vknode "
    assert len(calls) > 1
    assert [call for call in calls if own not in call] == []
