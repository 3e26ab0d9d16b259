"""`make test-slow` runs this folder. It needs git and the clone's history."""

import pytest

from tests.support import agents
from tests.support.deploy.cluster import Cluster
from tests.support.host import checked_host


@pytest.fixture
def cluster(pytestconfig):
    with Cluster(pytestconfig) as cluster:
        yield cluster


@pytest.fixture(params=["process"])
def host(request):
    """Yield the node on which this tier runs the tests of `tests.shared`."""
    yield from checked_host(request)


@pytest.fixture
def wrap_agent(tmp_path, monkeypatch):
    """Call it with the words of a program through which agents are to be started."""

    def wrap(words):
        wrapper = tmp_path / "wrapped"
        wrapper.write_text(f'#!/bin/sh\nexec {words} {agents.VKNODE} "$@"\n')
        wrapper.chmod(0o755)
        monkeypatch.setattr(agents, "VKNODE", str(wrapper))

    return wrap


@pytest.fixture
def ordinary_user(wrap_agent, is_root):
    """Under root, the agent loses its privileges in a user namespace, and keeps its files."""
    if is_root:
        wrap_agent("unshare --map-user=1000 --map-group=1000")
