"""What a pod with several tasks asks of Slurm, when it is refused, and what each task is told."""

from contextlib import ExitStack

import pytest

from tests.quick.providers.test_slurm_options import FLAGS, MIB, config, cpu, manifest, request
from vknode.providers.slurm.annotations import network_wish
from vknode.providers.slurm.formats.pod_file import pod_from
from vknode.providers.slurm.formats.step_files import StepPlan
from vknode.providers.slurm.job.ranks import pod_of_task
from vknode.providers.slurm.job.step import _lease_port
from vknode.providers.slurm.options import runner_arguments, spans_tasks
from vknode.providers.slurm.refusals import refusal_of_new_pod

ALLOWED = {"allowedOptions": "nodes tasks-per-node ntasks batch", "namespaces": ["team"]}
MAIN = {"name": "main", "image": "i", "command": ["true"]}


def ours(**values):
    return {f"slurm.vknode/{name.replace('_', '-')}": value for name, value in values.items()}


def test_each_node_has_room_for_its_tasks_and_for_what_the_first_also_runs():
    task = {"cpu": 2}, {"memory": 1000 * MIB, "nvidia.com/gpu": 2}
    sidecar = {"cpu": 0.5}, {"memory": 100 * MIB}, "sidecar"
    words = request([task], [sidecar], ours(nodes="2", tasks_per_node="3", mpi="pmix"), **ALLOWED)
    memory = 3 * (1000 + 64 + 48) + (100 + 64) + 96 + 32
    assert {"--nodes=2", "--ntasks=6", "--ntasks-per-node=3", "--cpus-per-task=3"} <= words
    assert {f"--mem={memory}M", "--gres=gpu:6"} <= words
    assert not any("mpi" in word for word in words)


def test_an_init_container_is_counted_once():
    words = request([cpu(1)], [cpu(3)], ours(tasks_per_node="2"), **ALLOWED)
    assert {"--nodes=1", "--cpus-per-task=2"} <= words


@pytest.mark.parametrize("allowed", ["tasks-per-node", "ntasks-per-node"])
@pytest.mark.parametrize("asked", ["tasks_per_node", "ntasks_per_node"])
def test_tasks_per_node_has_two_names(allowed, asked):
    keys = {"allowedOptions": allowed, "options": {"tasks-per-node": 8}}
    words = request([cpu(1)], annotations=ours(**{asked: "2"}), **keys)
    assert {word for word in words if "tasks-per-node" in word} == {"--ntasks-per-node=2"}


@pytest.mark.parametrize(
    ("runtime", "options", "annotations", "arguments", "spans"),
    [
        ("apptainer", {}, {}, ["job"], False),
        ("apptainer", {}, ours(nodes="1", tasks_per_node="1"), ["job"], False),
        ("apptainer", {"nodes": 2, "mpi": "pmi2"}, {}, ["tasks", "pmi2"], True),
        ("apptainer", {"mpi": "pmi2"}, ours(nodes="2", mpi="PMIx"), ["tasks", "pmix"], True),
        ("apptainer", {}, {FLAGS: "-N 2 -n 8"}, ["tasks", ""], True),
        ("apptainer", {"ntasks": 4}, {}, ["job"], False),
        ("none", {"nodes": 2}, {}, ["tasks", ""], True),
        ("none", {"nodes": "2-4", "ntasks": 8}, {}, ["job"], True),
        ("none", {"nodes": 2, "ntasks": 8}, ours(tasks_per_node="4"), ["tasks", ""], True),
    ],
)
def test_who_starts_the_tasks(runtime, options, annotations, arguments, spans):
    site = config(runtime=runtime, options=options, **ALLOWED)
    pod = manifest(annotations, containers=[MAIN])
    assert (runner_arguments(site, pod), spans_tasks(site, pod)) == (arguments, spans)


@pytest.mark.parametrize(
    ("annotations", "containers", "cause"),
    [
        *(
            (ours(nodes=text), [MAIN], "nodes must be one whole number from 1 to 4096")
            for text in ("0", "-1", "2-4", "two", "1k", "4097", "9" * 5000, "٢")
        ),
        (ours(nodes=" "), [MAIN], "--nodes needs a number"),
        (ours(tasks_per_node="513"), [MAIN], "tasks-per-node must be one whole number"),
        (ours(nodes="2", ntasks="3"), [MAIN], "--ntasks=3 is not nodes times tasks-per-node"),
        (ours(nodes="2", ntasks="1"), [MAIN], "--ntasks=1 is not"),
        (ours(nodes="2", mpi="pmix; id"), [MAIN], "mpi must be pmix, pmi2"),
        (ours(nodes="2", batch="big"), [MAIN], "cannot have --batch"),
        (ours(nodes="2"), [MAIN, MAIN | {"name": "other"}], "one main container"),
        (ours(nodes="2"), [MAIN | {"tty": True}], "no stdin or tty"),
        (ours(network="pods"), [MAIN], "set slurm.vknode/network to pod or host"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_pod_that_cannot_work_is_told_why(annotations, containers, cause):
    pod = manifest(annotations, containers=containers)
    assert cause in refusal_of_new_pod(config(**ALLOWED), pod)
    assert not spans_tasks(config(**ALLOWED), pod)


@pytest.mark.parametrize("name", ["nodes", "tasks_per_node"])
def test_several_tasks_need_the_sites_consent(name):
    pod = manifest(ours(**{name: "2"}), containers=[MAIN])
    assert "is not in `allowedOptions`" in refusal_of_new_pod(config(namespaces=["team"]), pod)


@pytest.mark.parametrize(("value", "wish"), [(" Pod ", "pod"), ("HOST", "host")])
def test_a_pods_choice_of_network_never_reaches_sbatch(value, wish):
    assert network_wish(ours(network=value)) == wish
    words = request([cpu(1)], annotations=ours(network=value), options={"network": "no_vni"})
    assert {word for word in words if "network" in word} == {"--network=no_vni"}


def test_any_other_network_is_sbatchs_own():
    annotations = ours(network="no_vni")
    assert network_wish(annotations) is None
    assert "--network=no_vni" in request([cpu(1)], [], annotations, allowedOptions="network")


def test_a_task_gets_the_steps_variables_but_no_credential_and_the_pods_own_win():
    spec = MAIN | {"command": ["$(RANK)", "$$(RANK)", "$(TEXT)"]}
    own = {"MASTER_PORT": "1234", "TEXT": "$(RANK)"}
    resolved = {"command": [], "args": [], "env": own, "mounts": [], "requests": {}}
    staged = {
        "manifest": manifest(containers=[spec]),
        "containers": {"main": resolved | {"limits": {"nvidia.com/gpu": 4}}},
        "address": "ADDRESS",
        "hostname": "p",
        "domain": "cluster.local",
        "volumes": {},
    }
    place = {"PROCID": "5", "LOCALID": "1", "NODEID": "2", "STEP_NUM_TASKS": "6"}
    of_slurm = place | {"STEP_NUM_NODES": "3", "JWT": "secret"}
    of_step = {f"SLURM_{name}": value for name, value in of_slurm.items()}
    of_step |= {"PMI_FD": "9", "UCX_TLS": "rc", "OF_THE_USER": "1"}
    plan = StepPlan("c1", "10.0.0.1", "10.0.0.1", master_port=20000, per_node=2)

    (task,) = pod_of_task(pod_from(staged, ()), plan, [], of_step).containers
    assert task.command == ["5", "$(RANK)", "$(RANK)"]
    wanted = {"PET_MASTER_PORT": "1234", "PET_NPROC_PER_NODE": "4", "PMI_FD": "9", "UCX_TLS": "rc"}
    assert task.env.items() >= (own | wanted).items()
    assert task.env.keys().isdisjoint({"SLURM_JWT", "OF_THE_USER"})


def test_two_jobs_on_a_node_never_get_one_master_port(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "9999")
    with ExitStack() as first, ExitStack() as second:
        assert _lease_port(first) != _lease_port(second)
