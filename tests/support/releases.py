"""Earlier releases, taken from this repository's history."""

import subprocess

from tests.support.agents import ROOT
from tests.support.tools import cached

FIRST = "db92645"


def shown(path):
    """A file as the first release had it."""
    return _git("show", f"{FIRST}:{path}").decode()


def first_release():
    """The variables with which the `vknode` command runs that release's code."""

    def unpack(directory):
        archive = _git("archive", FIRST, "vknode")
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)

    return {"PYTHONPATH": str(cached(f"release-{FIRST}", unpack))}


def ran_the_node(api, name):
    """Whether the first release wrote the node's lease. It knew no `vknode/instance`."""
    return set(api.lease(name)["metadata"]["annotations"]) == {"vknode/agent"}


def _git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    assert not done.returncode, f"this needs a clone with its history: {done.stderr.decode()}"
    return done.stdout
