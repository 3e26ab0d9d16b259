"""`vknode doctor` says what is wrong with a site's configuration, and how to fix it."""

import json
import re

import pytest

from tests.support.agents import flags, run_vknode

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ({}, "ok +provider"),
        ({"ssh": "-F /dev/null -p 1 127.0.0.1"}, "FAIL.*refused.* work with no prompt"),
        ({"python": "absent"}, "FAIL.*set `python` to Python 3.11"),
        ({"setup": "PATH=/absent"}, "FAIL.*has no sbatch, squeue.*`module load NAME` to `setup`"),
        ({"setup": "PATH=/usr/bin:/bin"}, "FAIL.*has no apptainer.*or set `runtime: none`"),
        ({"partition": "gpu"}, "FAIL.*no partition 'gpu': set `partition` to one of main, urgent"),
        ({"workDir": "/proc/work"}, "FAIL.*set `workDir` to a directory that this user can write"),
    ],
    ids=["sound", "ssh", "python", "commands", "apptainer", "partition", "workDir"],
)
def test_it_names_the_cause_and_the_fix(slurm, control_plane, tmp_path, change, finding):
    config = slurm.config(tmp_path / "work", ssh=True)
    if "setup" in change:
        change = {"setup": [*config["setup"], change["setup"]]}
    (file := tmp_path / "slurm.json").write_text(json.dumps(config | change))
    settings = {"provider": "slurm", "provider_config": file, "state_dir": tmp_path / "state"}
    settings |= {"kubeconfig": control_plane.kubeconfig, "node_ip": "127.0.0.1", "kubelet_port": 0}
    done = run_vknode("doctor", *flags(settings))
    assert re.search(finding, done.stdout), done.stdout + done.stderr
    assert done.returncode == bool(change)
