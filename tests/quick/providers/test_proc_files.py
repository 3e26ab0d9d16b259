"""A container's processes and variables are found in /proc, on any kernel and at any moment."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from vknode.host.shim import processes
from vknode.providers.slurm.job import enter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")

# The child is started by a thread, as Apptainer's are, and the kernel lists it under that thread.
FAMILY = """
import subprocess, threading
command = ["sh", "-c", "sleep 60 & echo $$ $!; wait"]
threading.Thread(target=subprocess.run, args=[command]).start()
"""


@pytest.fixture(params=["as the kernel is", "with no lists"])
def family(request, monkeypatch):
    """Yields the PIDs of a parent, its child and its grandchild."""
    if request.param == "with no lists":
        monkeypatch.setattr(processes, "_LISTS_CHILDREN", False)
        monkeypatch.setattr(enter, "_LISTS_CHILDREN", False)
    with subprocess.Popen([sys.executable, "-c", FAMILY], stdout=subprocess.PIPE) as parent:
        child, grandchild = map(int, parent.stdout.readline().split())
        yield parent.pid, child, grandchild
        os.kill(grandchild, signal.SIGKILL)


def test_a_shim_finds_every_process_whose_memory_counts(family):
    parent, child, grandchild = family
    assert processes.descendants_of(parent) == [child, grandchild]


def test_only_the_starters_own_children_are_found(family):
    parent, child, _ = family
    assert [found.name for found in enter.children(str(parent))] == [str(child)]


@contextmanager
def running(*command, variables):
    with subprocess.Popen(command, env=variables) as process:
        try:
            yield Path("/proc", str(process.pid))
        finally:
            process.kill()


def test_a_hook_gets_the_variables_of_a_container_that_is_just_loading_a_program():
    again = 'exec /bin/sh -c "$0" "$0"'
    with running("/bin/sh", "-c", again, again, variables={"RANK": "0"}) as process:
        ranks = Counter(enter._variables_of(process).get(b"RANK") for _ in range(300))
    assert ranks == {b"0": 300}


def test_a_container_with_no_variables_can_be_entered():
    with running("/bin/sleep", "60", variables={}) as process:
        assert enter._variables_of(process) == {}
