"""Sites differ in how they set up programs, and in what they let their users see."""

from tests.support.site.system import PYTHON
from tests.support.space import terminated
from tests.support.waiting import until

NEVER = {"restartPolicy": "Never"}
NO_SUCH_MODULE = "Unable to locate a modulefile for 'cuda'"


def test_modules_load_on_the_login_node_and_in_the_job(remote):
    remote.configure(setup=["module load python apptainer"])
    done = remote.doctor()
    assert done.returncode == 0, done.stdout
    assert remote.output(remote.sh("echo ran")) == "ran\n"


def test_doctor_quotes_the_line_of_setup_that_fails(remote):
    done = remote.doctor(setup=["module load cuda", "export AFTER=1"])
    assert done.returncode == 1
    said = " ".join(done.stdout.split())
    assert "module load cuda" in said
    assert NO_SUCH_MODULE in said
    assert "AFTER" not in said


def test_a_pod_quotes_the_line_of_setup_that_fails_only_in_its_job(remote):
    line = '[ -z "$SLURM_JOB_ID" ] || module load cuda'
    remote.start(runtime="none", setup=[line, "export AFTER=1"])
    remote.run(remote.sh("true"), **NEVER)
    status = remote.space.wait_phase("Failed")["status"]
    assert status["reason"] == "RunnerFailed"
    assert line in status["message"]
    assert NO_SUCH_MODULE in status["message"]


def test_a_pod_quotes_apptainer_when_its_container_cannot_start(remote):
    damaged = remote.directory / "damaged.sif"
    damaged.write_bytes(b"no image" * 1000)
    remote.start(allowHostPath=True)
    remote.run(remote.sh("true", image=str(damaged)), **NEVER)
    end = terminated(remote.space.wait_phase("Failed"))
    assert end["reason"] == "StartError"
    assert "image format not recognized" in end["message"]


def test_the_program_may_be_called_singularity(remote):
    programs = remote.directory / "programs"
    programs.mkdir()
    for path in remote.slurm.login.path("/opt/apptainer/bin").iterdir():
        if path.name != "apptainer":
            (programs / path.name).symlink_to(f"/opt/apptainer/bin/{path.name}")
    remote.use_new_work_dir()
    setup = [f"export PATH={programs}:$PATH", "export APPTAINER_NO_HTTPS=1"]
    remote.configure(python=PYTHON, setup=setup)
    remote.run(remote.idler("echo $V", env=[{"name": "V", "value": "set"}]))
    remote.space.wait_ready()
    assert until(remote.logs, "its first line") == "set\n"
    assert remote.kubectl("exec", "p", "--", "sh", "-c", "echo $V").stdout == b"set\n"


def test_a_site_may_hide_its_nodes(remote):
    with remote.slurm.configured("PrivateData=nodes,jobs"):
        remote.start(runtime="none")
        assert remote.output(remote.sh("echo ran")) == "ran\n"
        until(lambda: remote.capacity().get("cpu") == "8", "the partition's CPUs")
        assert remote.capacity()["memory"] == "8000Mi"


def test_a_site_may_have_no_default_partition(remote):
    with remote.slurm.partition("main", Default=("NO", "YES")):
        remote.start(
            runtime="none",
            perNamespace={remote.space.name: {"partition": "main"}},
            presets={"big": {"partition": "gpu"}},
        )
        remote.run(remote.sh("true"), name="plain", **NEVER)
        preset = {"annotations": {"slurm.vknode/preset": "big"}}
        remote.run(remote.sh("true"), name="big", metadata=preset, **NEVER)
        for name, partition in {"plain": "main", "big": "gpu"}.items():
            remote.space.wait_phase("Succeeded", name)
            assert remote.shown(name)["Partition"] == partition
        until(lambda: remote.capacity().get("cpu") == "8", "the partitions' CPUs")


def test_amds_gpus_are_counted_as_amds(remote):
    with remote.slurm.configured(gpu="mi250"):
        remote.start(runtime="none")
        remote.space.api.wait_ready(remote.space.name)
        gpus = {name: count for name, count in remote.capacity().items() if "gpu" in name}
        assert gpus == {"amd.com/gpu": "2"}


def test_a_poll_interval_may_have_a_space(remote):
    done = remote.doctor(pollInterval="1m 30s")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_pods_name_is_in_the_clusters_domain(remote):
    remote.start({"cluster_domain": "example.org"})
    hosts = remote.output(remote.sh("cat /etc/hosts"), subdomain="s")
    assert f"p.s.{remote.space.name}.svc.example.org" in hosts.split()
