"""Restart policies of pods and containers, back-off, and a lost sandbox."""

from pathlib import Path

import psutil

from tests.kubelet.lab import images
from tests.kubelet.manifests import (
    IDLE,
    await_file,
    count_runs,
    env,
    idle,
    mount,
    record,
    sh,
    sidecar,
    volume,
)
from tests.kubelet.points import (
    failed,
    idling,
    printed,
    ready,
    restarts,
    succeeded,
    terminated,
    waiting,
)
from tests.kubelet.scenario import DOCKER, Stage, one_pod, scenario


def first_exits(code, then=IDLE):
    return f"{count_runs()}; echo run $run; [ $run != 1 ] || exit {code}; {then}"


def rule(operator, *codes):
    exit_codes = {"operator": operator, "values": codes}
    return {
        "restartPolicy": "Never",
        "restartPolicyRules": [{"action": "Restart", "exitCodes": exit_codes}],
    }


one_pod(
    "always_restarts_after_success",
    sh(first_exits(0)),
    restartPolicy="Always",
    until=ready & idling,
    shows=("restartCount: 1", "lastState: terminated Completed 0"),
)
one_pod(
    "on_failure_restarts_until_success",
    sh(first_exits(2, "true")),
    restartPolicy="OnFailure",
    shows=("restartCount: 1", "phase: Succeeded"),
)
one_pod(
    "a_crash_loop_backs_off",
    sh("exit 1"),
    restartPolicy="Always",
    until=restarts(2) & waiting("CrashLoopBackOff"),
    shows=("phase: Running", "event.BackOff: Warning"),
    slow=True,
)
one_pod(
    "a_failed_init_container_is_retried",
    idle(),
    initContainers=[sh(first_exits(1, "true"), "first")],
    restartPolicy="Always",
    until=ready & idling,
    shows="first.restartCount: 1",
)
one_pod(
    "a_sidecar_restarts_in_a_pod_that_never_does",
    idle(),
    initContainers=[sidecar(first_exits(0))],
    until=ready & idling & printed("idle", "side"),
    shows="side.restartCount: 1",
)
one_pod(
    "an_empty_dir_outlives_a_restart",
    sh("ls /v; touch /v/kept; " + first_exits(1, "true"), volumeMounts=[mount()]),
    volumes=[volume(emptyDir={})],
    restartPolicy="OnFailure",
    shows="main.log: kept",
)
one_pod(
    "the_root_file_system_is_new_after_a_restart",
    sh("test ! -e /old; touch /old; " + first_exits(1, "true")),
    restartPolicy="OnFailure",
    shows="main.log: run 2",
    on=DOCKER,
)

one_pod(
    "a_container_may_never_restart_in_an_always_pod",
    sh("exit 1", restartPolicy="Never"),
    idle("other"),
    restartPolicy="Always",
    until=terminated() & printed("idle", "other"),
    shows=("main.restartCount: 0", "phase: Running"),
)
one_pod(
    "a_container_may_restart_on_failure_in_a_never_pod",
    sh(first_exits(1, "true"), restartPolicy="OnFailure"),
    shows="main.restartCount: 1",
)
one_pod(
    "a_container_may_always_restart_in_a_never_pod",
    sh(first_exits(0), restartPolicy="Always"),
    until=ready & idling,
    shows="main.restartCount: 1",
)
one_pod(
    "an_init_container_that_never_restarts_fails_an_always_pod",
    idle(),
    initContainers=[sh("exit 1", "first", restartPolicy="Never")],
    restartPolicy="Always",
    until=failed,
    shows="first.restartCount: 0",
)
one_pod(
    "a_rule_restarts_on_a_listed_code",
    sh(first_exits(42, "exit 1"), **rule("In", 42)),
    until=failed,
    shows=("main.restartCount: 1", "main.state: terminated Error 1"),
)
one_pod(
    "a_rule_restarts_on_an_unlisted_code",
    sh(first_exits(1, "exit 42"), **rule("NotIn", 42)),
    until=failed,
    shows=("main.restartCount: 1", "main.state: terminated Error 42"),
)


@scenario("previous: run 1")
def the_previous_run_has_a_log(trial):
    trial.run(sh(first_exits(1)), restartPolicy="Always")
    trial.observe(ready & idling)
    trial.note("previous", trial.kubectl("logs", "pod", "--previous"))


@scenario("main.restartCount: 1", "event.Killing.main", f"main.image: {images.APP}", on=DOCKER)
def a_new_image_restarts_the_container(trial):
    trial.run(idle(), restartPolicy="Always")
    trial.wait(ready & idling)
    trial.patch({"spec": {"containers": [{"name": "main", "image": images.APP}]}})
    trial.observe(restarts(1) & ready & idling)


@scenario("main.restartCount: 0", "observedGeneration: 2")
def other_updates_restart_nothing(trial):
    trial.run(sh(await_file("go")))
    trial.wait(ready)
    tolerations = [{"operator": "Exists"}, *trial.space.pod("pod")["spec"]["tolerations"]]
    trial.patch({"metadata": {"labels": {"a": "b"}}, "spec": {"tolerations": tolerations}})
    trial.touch("go")
    trial.observe(succeeded)


def run_with_init_container(trial):
    """Returns the sandbox's process and the main container's, of those in the lab."""
    main = sh(f"{record('main')}; {IDLE}", env=env(MARK="NAMESPACE"))
    trial.run(main, initContainers=[sh(record("init"), "first")], restartPolicy="Always")
    trial.wait(ready & idling)
    processes = list(psutil.process_iter(["cmdline", "environ"]))
    workload = next(
        found for found in processes if (found.info["environ"] or {}).get("MARK") == trial.namespace
    )
    sandbox = next(
        found
        for found in processes
        if found.info["cmdline"] == ["/pause", "-P"] and network_of(found) == network_of(workload)
    )
    return sandbox, workload


def network_of(process):
    try:
        return Path(f"/proc/{process.pid}/ns/net").readlink()
    except OSError:  # it has ended
        return None


INIT_AGAIN = "journal: init\npod/journal: main\npod/journal: init\npod/journal: main"


# A kubelet may learn of either death first. If it is the sandbox's, it kills the container. If it
# is the container's, it fails to restart the container in the dead sandbox, and then backs off.
@scenario(
    INIT_AGAIN,
    on=DOCKER,
    stage=Stage.QUIET,
    racy=("*/event.Killing.main", "*/event.Failed", "*/event.BackOff"),
)
def init_containers_run_again_after_a_reboot(trial):
    for process in run_with_init_container(trial):
        process.kill()
    trial.observe(restarts(1) & ready & idling)


@scenario(INIT_AGAIN, "event.SandboxChanged", on=DOCKER, slow=True)
def a_dead_sandbox_is_replaced(trial):
    sandbox, _ = run_with_init_container(trial)
    sandbox.kill()
    trial.observe(restarts(1) & ready & idling)
