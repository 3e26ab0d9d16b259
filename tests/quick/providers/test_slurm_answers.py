"""What the login node and the runner make of Slurm's answers, and of a failing `setup`."""

import subprocess
import sys
import time

import anyio
import pytest

from vknode.providers.slurm.config import SlurmConfig
from vknode.providers.slurm.job import time_limit
from vknode.providers.slurm.job.time_limit import Allocation
from vknode.providers.slurm.login.partitions import Partitions
from vknode.providers.slurm.script import with_setup
from vknode.providers.slurm.site.failures import of_sbatch

FAILED = "sbatch: error: Batch job submission failed: "
POLICY = f"{FAILED}Job violates accounting/QOS policy (job submit limit, user's size and/or time"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (f"{FAILED}Required partition not available (inactive or drain)", "Closed"),
        (f"{FAILED}System submissions disabled", "Closed"),
        (f"{FAILED}Required node not available (down, drained or reserved)", "Closed"),
        (f"{FAILED}Requested reservation not usable now", "Closed"),
        (f"sbatch: error: QOSMaxSubmitJobPerUserLimit {POLICY}", "OverLimit"),
        (f"{FAILED}MaxJobCount limit reached", "OverLimit"),
        (f"sbatch: error: QOSMaxWallDurationPerJobLimit {POLICY}", "JobRefused"),
        (f"{FAILED}Requested reservation is invalid", "JobRefused"),
        (f"{FAILED}Access denied to requested reservation", "JobRefused"),
        (f"{FAILED}Requested node configuration is not available", "JobRefused"),
        (f"{FAILED}No partition specified or system default partition", "JobRefused"),
        (f"sbatch: error: name a project {FAILED}Unspecified error", "JobRefused"),
        ("sbatch: unrecognized option '--colour'", "JobRefused"),
        ("sbatch: error: Invalid --mem specification", "JobRefused"),
        (f"{FAILED}Socket timed out on send/recv operation", "Failure"),
        (f"{FAILED}Unable to contact slurm controller (connect failure)", "Failure"),
        (f"{FAILED}Invalid authentication credential", "Failure"),
        (f"{FAILED}Resource temporarily unavailable", "Failure"),
        ("sbatch gave no answer within 60s", "Failure"),
    ],
)
def test_an_error_of_sbatch_fails_a_pod_only_if_it_is_final(message, kind):
    assert type(of_sbatch(message)).__name__ == kind


class Site:
    def __init__(self, private):
        self.settings = lambda: {"PrivateData": private, "DefMemPerCPU": "1000"}

    def run(self, program, *_):
        resources = "cpu=8,mem=62.50G,gres/gpu=6,gres/gpu:mi250=4,gres/gpu:a100=2"
        return {
            "scontrol": f"PartitionName=a State=UP Nodes=c[1-2] TotalCPUs=8 TRES={resources}\n"
            "PartitionName=b State=DRAIN Nodes=c3 TotalCPUs=4 DefMemPerNode=500 MaxTime=10:00",
            "sinfo": "a|c1|idle|4|32000|gpu:mi250:4(S:0)\na|c2|mixed|4|32000|gpu:a100:2\n"
            "b|c3|idle|4|32000|(null)",
        }[program]


@pytest.mark.parametrize("private", ["none", "jobs,nodes"])
def test_gpus_are_counted_by_vendor_and_a_drained_partition_offers_nothing(private):
    found = Partitions(Site(private)).survey([""])
    gpus = {"amd.com/gpu": 4, "nvidia.com/gpu": 2}
    assert found["capacity"] == {"cpus": 8, "mebibytes": 64000, **gpus}
    assert found["rules"]["a"] == {"max_time": "UNLIMITED", "memory_per_cpu": 1000}
    assert found["rules"]["b"] == {"max_time": "10:00", "memory_per_node": 500}


def run_setup(*lines):
    config = SlurmConfig(workDir="/w", setup=list(lines), python=sys.executable)
    script = with_setup(config, "-c", "import os; print(os.environ.get('A'))")
    return subprocess.run(["bash", "-s"], input=script, text=True, capture_output=True)


def test_a_failure_that_setup_handles_or_that_is_in_another_file_is_none(tmp_path):
    (tmp_path / "profile").write_text("false\nexport A=1\n")
    done = run_setup("false || true", f". {tmp_path}/profile", "cat", "[ -z x ] && exit")
    assert (done.returncode, done.stdout, done.stderr) == (0, "1\n", "")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("load 'a b'", "no a b\nline 2 of `setup` has failed: load 'a b'\n"),
        ("exit 0", "`setup` did not reach its end\n"),
        ("if then", "`if then'\n`setup` did not reach its end\n"),
    ],
)
def test_a_failing_line_of_setup_is_named_and_nothing_runs_after_it(line, said):
    done = run_setup('load() { echo "no $1"; return 3; }', line, "echo after")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.endswith(said)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("grace", "changes", "stopped_at", "state"),
    [
        (120, {}, 3600 - 121, "TIMEOUT"),
        (7200, {}, 1800, "TIMEOUT"),
        (120, {3000: (7200, False)}, 7200 - 121, "TIMEOUT"),
        (120, {1000: (1100, True)}, 1000, "PREEMPTED"),
        (120, {1000: (1005, True)}, None, None),
    ],
    ids=["limit", "half of it", "extended", "pre-empted", "too late to gain anything"],
)
async def test_a_pod_is_stopped_its_grace_period_before_its_jobs_end(
    monkeypatch, grace, changes, stopped_at, state
):
    began = anyio.current_time()
    allocations = [Allocation(0, 3600, False)]
    warn, warnings = anyio.create_memory_object_stream(1)

    async def ask(*_, **__):
        return allocations[-1]

    async def change():
        for at, (end, is_preempted) in changes.items():
            await anyio.sleep(at)
            allocations.append(Allocation(0, end, is_preempted))
            if is_preempted:
                warn.send_nowait(None)

    monkeypatch.setattr(time_limit, "run_sync", ask)
    monkeypatch.setattr(time, "time", lambda: round(anyio.current_time() - began, 3))
    outcome = None, None
    with warn, warnings, anyio.move_on_after(8000):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(change)
            ending = await time_limit.wait_for_the_end(grace, warnings)
            outcome = time.time(), ending
    assert outcome == (stopped_at, state)
