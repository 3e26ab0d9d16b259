"""One pod runs as several tasks on both compute nodes, and leaves nothing on either."""

import re
import time

import pytest

from tests.support.space import terminated
from tests.support.tools import tool_dir
from tests.support.waiting import until

FOUR = {"slurm.vknode/nodes": "2", "slurm.vknode/tasks-per-node": "2"}
RANKS = range(4)
SMALL = {"resources": {"requests": {"cpu": "1"}, "limits": {"memory": "300Mi"}}}
ALL_REDUCE = """
import array, socket
from mpi4py import MPI
world = MPI.COMM_WORLD
numbers = array.array("i", [world.rank + 1]) * 500_000
world.Allreduce(MPI.IN_PLACE, numbers)
print("sum", *set(numbers), "of", world.size, "on", socket.gethostname(), flush=True)
"""
SUMS = [f"{rank}: sum 10 of 4 on c{rank // 2 + 1}" for rank in RANKS]
ABORT = """
world.Barrier()
if world.rank == 3:
    print("last words", flush=True)
    world.Abort(5)
world.Barrier()
"""
# It pauses before it saves, so that any further signal, or the loss of its root, comes first.
TRAINING = """
trap 'echo TERM >> /out/signals-$RANK; stopping=1' TERM
echo weights > /weights
echo begun
until [ "$stopping" ]; do sleep 0.2 & wait; done
for pause in 1 2; do sleep 0.5 & wait; done
cat /weights /etc/group > /out/checkpoint-$RANK
"""
RANK_3_STAYS = "[ $RANK != 3 ] || while true; do sleep 1 & wait; done"


@pytest.fixture
def tasks(remote):
    """Yields a node that allows several tasks, and checks both compute nodes afterwards."""
    remote.configure(allowedOptions=["nodes", "tasks-per-node"], scratchDir="/local/tasks")
    yield remote
    remote.check_nothing_is_left()
    for name in ("c1", "c2"):
        host = remote.slurm.hosts[name]
        assert not list(host.local.glob("tasks/*"))
        assert not list(host.path("/dev/shm").glob("vknode-*"))
        until(lambda host=host: not host.processes("srun", "python3", "sleep"), "its processes")


def run_tasks(node, container, annotations=None, **spec):
    metadata = {"annotations": FOUR | (annotations or {})}
    node.run(container | SMALL, metadata=metadata, **{"restartPolicy": "Never"} | spec)


def mounting(**paths):
    return [{"name": name, "mountPath": path} for name, path in paths.items()]


def host_paths(**paths):
    return [{"name": name, "hostPath": {"path": str(path)}} for name, path in paths.items()]


def lines_with(node, word, count=4):
    def found():
        lines = sorted(line for line in node.logs("-cmain").splitlines() if word in line)
        return lines if len(lines) >= count else None

    return until(found, f"{count} lines with {word}", 60)


def end_of(node):
    return terminated(node.space.wait(terminated, "the end", timeout=90))


def run_with_mpi(node, program, library, plugin, **paths):
    """Runs a Python program, with an MPI from conda-forge that is mounted at /mpi."""
    prefix = tool_dir(library, "mpi4py").parent
    main = {
        "name": "main",
        "image": node.image,
        "command": ["/mpi/bin/python", "-B", "-c", program],
        "env": [{"name": name, "value": "/mpi"} for name in ("OPAL_PREFIX", "PMIX_PREFIX")],
        "volumeMounts": mounting(mpi="/mpi", **paths),
    }
    volumes = host_paths(mpi=f"/opt/tools/{prefix.name}", **paths)
    run_tasks(node, main, {"slurm.vknode/mpi": plugin}, volumes=volumes)


@pytest.mark.parametrize(("library", "plugin"), [("mpich", "pmi2"), ("openmpi", "pmix")])
def test_an_mpi_program_does_an_all_reduce_across_two_nodes(tasks, library, plugin):
    tasks.start(allowHostPath=True)
    # The busybox image has no C library, so it borrows the compute node's.
    run_with_mpi(tasks, ALL_REDUCE, library, plugin, lib="/lib/x86_64-linux-gnu", loader="/lib64")
    assert end_of(tasks)["exitCode"] == 0, tasks.logs()
    assert lines_with(tasks, "sum") == SUMS


def test_mpi_works_with_no_image_and_its_abort_leaves_the_log_and_nothing_else(tasks):
    tasks.start(runtime="none", allowHostPath=True)
    run_with_mpi(tasks, ALL_REDUCE + ABORT, "mpich", "pmi2")
    end = end_of(tasks)
    assert (end["exitCode"], "MPI_Abort" in end["message"]) == (137, True)
    assert lines_with(tasks, "sum") == SUMS
    assert "3: last words\n" in tasks.logs()


def test_each_rank_has_its_variables_and_volumes_and_only_the_first_node_has_the_rest(tasks):
    tasks.start()
    tasks.space.create("secrets", "s", stringData={"key": "first-secret"})
    script = """
    echo is '$(RANK)' $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $NODE_RANK $GROUP_RANK \
        $PET_NODE_RANK/$PET_NNODES `hostname` $FROM_SECRET `cat /s/key` `ls /e`
    echo master $MASTER_ADDR:$MASTER_PORT $PET_MASTER_ADDR:$PET_MASTER_PORT >&2
    [ $RANK != 0 ] || httpd -p $MASTER_PORT -h /etc
    [ $RANK != 0 ] || httpd -p 8123 -h /etc
    until wget -q -O /dev/null http://$MASTER_ADDR:$MASTER_PORT/group 2>&-; do sleep 0.2; done
    until grep -q second /s/key; do sleep 0.2; done
    echo fresh
    """
    secret = {"secretKeyRef": {"name": "s", "key": "key"}}
    main = tasks.idler(
        script,
        env=[{"name": "FROM_SECRET", "valueFrom": secret}, {"name": "GROUP_RANK", "value": "own"}],
        volumeMounts=mounting(s="/s", e="/e"),
        readinessProbe={"tcpSocket": {"port": 8123}, "periodSeconds": 1},
        lifecycle={"postStart": {"exec": {"command": ["sh", "-c", "echo $RANK > /hooked"]}}},
    )
    init = tasks.sh("touch /e/from-init", "init", volumeMounts=mounting(e="/e"))
    sidecar = tasks.idler("echo beside $SLURM_JOB_ID", "sidecar", restartPolicy="Always")
    sidecar["resources"] = {"requests": {"cpu": "1"}}
    volumes = [{"name": "s", "secret": {"secretName": "s"}}, {"name": "e"}]
    run_tasks(tasks, main, initContainers=[init, sidecar], volumes=volumes)
    tasks.space.wait_ready(timeout=60)

    assert lines_with(tasks, " is ") == [
        "0: is 0 0/4 0/2 0 own 0/4 c1 first-secret first-secret from-init",
        "1: is 1 1/4 1/2 0 own 1/4 c1 first-secret first-secret from-init",
        "2: is 2 2/4 0/2 1 own 2/4 c2 first-secret first-secret",
        "3: is 3 3/4 1/2 1 own 3/4 c2 first-secret first-secret",
    ]
    (master,) = {line[3:] for line in lines_with(tasks, "master")}
    assert re.fullmatch(r"master (10\.99\.0\.11:\d+) \1", master)
    assert tasks.shown()["NumCPUs"] == "8"
    assert tasks.logs("-csidecar") == f"beside {tasks.job()}\n"
    assert tasks.kubectl("exec", "p", "-cmain", "--", "cat", "/hooked").stdout == b"0\n"

    second = tasks.slurm.hosts["c2"]
    assert list(second.path("/dev/shm").glob("vknode-*/s/key"))
    assert not list(second.local.rglob("key"))
    assert "first-secret" not in second("ps", "-eww", "-oargs")
    tasks.kubectl("patch", "secret", "s", '-p{"stringData": {"key": "second"}}', check=True)
    lines_with(tasks, "fresh")


def test_tasks_that_slurm_alone_tells_to_stop_have_not_succeeded_by_exiting_0(tasks):
    tasks.start(runtime="none")
    run_tasks(tasks, tasks.sh("trap 'exit 0' TERM; echo begun; sleep 600 & wait"))
    tasks.space.wait_ready(timeout=60)
    lines_with(tasks, "begun")
    tasks.slurm("scancel", "--signal=TERM", tasks.job())
    assert tasks.space.wait_phase("Failed", timeout=60)["status"]["reason"] == "Interrupted"


def test_a_failed_rank_ends_the_others_and_a_restart_begins_them_all(tasks):
    tasks.start(runtime="none")
    script = f"""
    cd {tasks.directory}
    if [ -e ended-$RANK ]; then echo again; exit; fi
    trap 'touch ended-$RANK; exit 9' TERM
    touch begun-$RANK
    [ $RANK = 2 ] || {{ sleep 600 & wait; }}
    until [ -e begun-0 -a -e begun-1 -a -e begun-3 ]; do sleep 0.1; done
    touch ended-2
    echo no data > /dev/termination-log
    exit 7
    """
    run_tasks(tasks, tasks.sh(script), restartPolicy="OnFailure")
    (status,) = tasks.space.wait_phase("Succeeded", timeout=90)["status"]["containerStatuses"]
    first = status["lastState"]["terminated"]
    assert (status["restartCount"], first["exitCode"]) == (1, 7)
    assert first["message"] == "rank 2 on c2 failed with exit code 7: no data\n"
    assert sorted(tasks.logs().splitlines()) == [f"{rank}: again" for rank in RANKS]


def train(node, script, grace):
    node.start(allowHostPath=True)
    main = node.sh(script, volumeMounts=mounting(out="/out"))
    volumes = host_paths(out=node.directory)
    run_tasks(node, main, volumes=volumes, terminationGracePeriodSeconds=grace)
    node.space.wait_ready(timeout=60)
    lines_with(node, "begun")
    node.wait_shielded(len(RANKS))


def check_each_has_saved_after_one_sigterm(node):
    for rank in RANKS:
        assert (node.directory / f"signals-{rank}").read_text() == "TERM\n", rank
        assert (node.directory / f"checkpoint-{rank}").read_text().startswith("weights\nroot:")


@pytest.mark.parametrize("cause", ["deletion", "scancel"])
def test_every_rank_gets_one_sigterm_and_keeps_its_root_until_the_kill(tasks, cause):
    train(tasks, TRAINING + RANK_3_STAYS, grace=5)
    if cause == "deletion":
        tasks.kubectl("delete", "pod", "p", check=True)
    else:
        tasks.slurm("scancel", tasks.job())
        pod = tasks.space.wait_phase("Failed", timeout=60)
        assert pod["status"]["reason"] == "Cancelled"
        assert terminated(pod)["message"] == "rank 3 on c2 failed with exit code 137"
    check_each_has_saved_after_one_sigterm(tasks)


def test_a_node_that_slurm_reaches_late_gets_no_second_sigterm(tasks):
    train(tasks, TRAINING + RANK_3_STAYS, grace=8)
    (slurmd,) = tasks.slurm.hosts["c2"].processes("slurmd")
    slurmd.suspend()
    try:
        tasks.slurm("scancel", tasks.job())
        until(lambda: tasks.job_files("*/processes/*/tasks/term"), "the runner's request to stop")
        time.sleep(1)  # each task looks for that request twice a second
    finally:
        slurmd.resume()
    tasks.space.wait_phase("Failed", timeout=60)
    check_each_has_saved_after_one_sigterm(tasks)


def test_the_ranks_get_their_sigterm_if_slurm_signals_only_the_runner(tasks):
    train(tasks, TRAINING, grace=30)
    tasks.slurm("scancel", "--batch", "--signal=TERM", tasks.job())
    tasks.space.wait_phase("Failed", timeout=60)
    check_each_has_saved_after_one_sigterm(tasks)


def test_a_command_with_its_own_srun_runs_once_and_is_told_so(tasks):
    tasks.start(runtime="none", options={"nodes": 2, "ntasks": 2})
    assert sorted(tasks.output(tasks.sh("srun --chdir=/ hostname")).split()) == ["c1", "c2"]
    until(lambda: tasks.space.events("RunsOnce"), "its Event")
