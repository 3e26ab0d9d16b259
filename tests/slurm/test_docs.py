"""The first example of docs/slurm.md runs as it is written."""

import re

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.docs import blocks
from tests.support.engines import run
from tests.support.waiting import until

JOB = "/apis/batch/v1/namespaces/default/jobs/gpu"


@pytest.fixture
def name(api):
    """The example's Job selects a node of this name."""
    yield "slurm"
    api.request("DELETE", JOB, {"propagationPolicy": "Background"})
    api.delete("/api/v1/namespaces/default/pods", grace=0)
    api.delete("/api/v1/nodes/slurm")


def replaced(text, old, new):
    assert old in text, f"the docs no longer have {old}"
    return text.replace(old, new)


def test_a_first_gpu_job(
    site, site_registries, api, control_plane, agent_settings, spawn_agent, tmp_path
):
    def kubectl(*arguments, **options):
        where = [f"--kubeconfig={control_plane.kubeconfig}", f"--cache-dir={tmp_path}/cache"]
        return run(control_plane.bin_dir / "kubectl", *where, *arguments, **options)

    config, job = blocks("docs/slurm.md", "A first GPU Job", "yaml")
    config = replaced(config, "me@login.example", site.ssh)
    config = replaced(config, "/scratch/me", str(site.user_directory()))
    job = replaced(job, "image: ", f"image: {site_registries[0]}/")
    file = tmp_path / "slurm.yaml"
    file.write_text(config)
    settings = {"provider": "slurm", "provider_config": file}

    done = run_vknode("doctor", *flags(agent_settings | settings))
    assert done.returncode == 0, done.stdout + done.stderr
    spawn_agent(**settings)
    kubectl("apply", "-f", "-", input=job)
    until(lambda: api.get(JOB)["status"].get("succeeded"), "the Job to succeed", 120)
    assert "Slurm job" in kubectl("describe", "pod", "-l", "job-name=gpu")
    # Apptainer's --nv has brought in the compute node's own nvidia-smi.
    assert re.fullmatch(r"GPU 0: A100 of c[12]\n", kubectl("logs", "job/gpu", "--follow"))
