"""`vknode doctor` says what is wrong with a site's configuration, and how to fix it."""

import re

import pytest

from tests.support.site.system import PYTHON


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({}, "ok +provider"),
        ({"python": "absent"}, "FAIL.*set `python` to Python 3.11"),
        (
            {"setup": ["PATH=/absent"], "python": PYTHON},
            "FAIL.*has no sbatch, squeue.*after `setup`.*load the module",
        ),
        (
            {"setup": ["module unload apptainer"]},
            "FAIL.*has no apptainer.*or set `runtime: none`",
        ),
        ({"partition": "big"}, "FAIL.*no partition 'big': set `partition` to one of .*urgent"),
        ({"workDir": "/etc/work"}, "FAIL.*set `workDir` to a directory that this user can write"),
    ],
    ids=["sound", "python", "commands", "apptainer", "partition", "workDir"],
)
def test_it_names_the_cause_and_the_fix(remote, change, finding):
    done = remote.doctor(**change)
    assert re.search(finding, done.stdout), done.stdout + done.stderr
    assert done.returncode == bool(change)


def test_it_says_that_ssh_must_work(remote):
    with remote.slurm.without("sshd"):
        done = remote.doctor()
    assert re.search("FAIL.*refused.* work with no prompt", done.stdout), done.stdout + done.stderr
    assert done.returncode == 1
