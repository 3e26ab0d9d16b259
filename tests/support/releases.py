"""Earlier releases, taken from this repository's history."""

import subprocess

from tests.support.agents import ROOT
from tests.support.tools import cached

FIRST = "db92645"
SECOND = "48d9e92"


def file_of(release, path):
    """Return the text of a file as that release had it."""
    return _git("show", f"{release}:{path}").decode()


def code_of(release):
    """The variables with which the `vknode` command runs that release's code."""
    return {"PYTHONPATH": str(_unpacked(f"release-{release}", release, "vknode"))}


def checkout_of(release):
    """Returns a directory with all the files of that release."""
    return _unpacked(f"checkout-{release}", release)


def ran_the_node(api, name):
    """Whether the first release wrote the node's lease. It knew no `vknode/instance`."""
    return set(api.lease(name)["metadata"]["annotations"]) == {"vknode/agent"}


def _unpacked(name, release, *paths):
    def unpack(directory):
        archive = _git("archive", release, *paths)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)

    return cached(name, unpack)


def _git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
    assert not done.returncode, f"this needs a clone with its history: {done.stderr.decode()}"
    return done.stdout
