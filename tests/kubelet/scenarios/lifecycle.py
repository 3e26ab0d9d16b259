"""Phases, exit codes, init containers, sidecars, deadlines and termination messages."""

from tests.kubelet.lab import images
from tests.kubelet.manifests import IDLE, await_file, exec_action, idle, probe, record, sh, sidecar
from tests.kubelet.points import (
    condition,
    event,
    failed,
    idling,
    printed,
    ready,
    running,
    succeeded,
    terminated,
)
from tests.kubelet.scenario import DOCKER, Stage, one_pod, scenario

one_pod("exit_zero_succeeds", sh("echo hello"), shows="main.log: hello")
one_pod("exit_code_is_reported", sh("exit 7"), until=failed, shows="terminated Error 7")
one_pod("a_running_pod_is_ready", idle(), until=ready & idling, shows="phase: Running")
one_pod(
    "one_failure_among_containers_fails_the_pod",
    sh("true"),
    sh("exit 3", "other"),
    until=failed,
    shows=("terminated Completed 0", "terminated Error 3"),
)
one_pod(
    "a_pod_with_an_ended_container_runs_unready",
    idle(),
    sh("true", "other"),
    until=idling & terminated("other"),
    shows=("phase: Running", "Ready: False ContainersNotReady"),
)
one_pod(
    "a_missing_command_is_a_start_error",
    {"name": "main", "image": images.BUSYBOX, "command": ["/no/such/program"]},
    until=failed,
    shows="terminated StartError 128",
)
one_pod(
    "the_scheduler_places_a_pod",
    sh("echo placed"),
    nodeName=None,
    shows=("event.Scheduled", "main.log: placed"),
)
one_pod("working_directory_is_used", sh("pwd", workingDir="/shared"), shows="main.log: /shared")
one_pod(
    "a_missing_working_directory_is_made",
    sh("pwd", workingDir="/not/there"),
    shows="main.log: /not/there",
    on=DOCKER,
)
one_pod(
    "tty_gives_a_terminal",
    sh("test -t 0; test -t 1; echo terminal", tty=True, stdin=True),
    shows="main.log: terminal",
)
one_pod("stdin_is_empty_by_default", sh("wc -c"), shows="main.log: 0")

one_pod(
    "init_containers_run_in_order",
    sh(record("main")),
    initContainers=[sh(record(name), name) for name in ("first", "second")],
    shows="journal: first\npod/journal: second\npod/journal: main",
)
one_pod(
    "a_failed_init_container_fails_the_pod",
    sh("true"),
    initContainers=[sh("exit 4", "first"), sh("true", "second")],
    until=failed,
    shows=("first.state: terminated Error 4", "main.state: waiting PodInitializing"),
)
one_pod(
    "a_pod_is_pending_during_init",
    sh("true"),
    initContainers=[idle("first")],
    until=printed("idle", "first"),
    shows=("phase: Pending", "Initialized: False ContainersNotInitialized"),
)

one_pod(
    "a_sidecar_runs_beside_the_main_container",
    idle(),
    initContainers=[sidecar()],
    until=ready & idling & printed("idle", "side"),
    shows=("side.state: running", "Initialized: True"),
)
one_pod(
    "a_failing_sidecar_does_not_fail_a_finished_pod",
    sh(await_file("up")),
    initContainers=[sidecar("trap 'exit 9' TERM; touch /shared/up; sleep 3600 & wait")],
    until=succeeded & terminated("side"),
    shows=("side.state: terminated Error 9", "event.Killing.side"),
)


@scenario("held/main.state: waiting PodInitializing", "pod/main.state: running")
def a_sidecars_startup_probe_holds_the_next_container(trial):
    started = probe(exec_action("test -e /shared/started"), failureThreshold=300)
    trial.run(idle(), initContainers=[sidecar(startupProbe=started)])
    trial.observe(event("Unhealthy") & printed("idle", "side"), label="held")
    trial.touch("started")
    trial.observe(ready & idling)


@scenario("closed/condition.Ready: False ReadinessGatesNotReady", "pod/condition.Ready: True")
def a_readiness_gate_holds_readiness(trial):
    trial.run(idle(), readinessGates=[{"conditionType": "example.com/open"}])
    trial.observe(condition("ContainersReady") & idling, label="closed")
    trial.api.set_condition(trial.space.path("pods", "pod"), "example.com/open", "True")
    trial.observe(ready)


@scenario("reason: DeadlineExceeded", "journal: term")
def a_shortened_deadline_fails_the_pod(trial):
    trial.run(sh(f"trap '{record('term')}; exit 5' TERM; echo idle; sleep 3600 & wait"))
    trial.wait(idling)
    trial.patch({"spec": {"activeDeadlineSeconds": 1}})
    trial.observe(failed & terminated())


@scenario("reason: DeadlineExceeded", stage=Stage.QUIET, slow=True)
def the_deadline_counts_init_containers(trial):
    trial.run(sh("true"), initContainers=[sh(IDLE, "first")], activeDeadlineSeconds=10)
    trial.wait(running("first"))
    trial.observe(failed & terminated("first"))


one_pod(
    "termination_message_is_read",
    sh("echo goodbye > /dev/termination-log"),
    shows="main.message: goodbye",
)
one_pod(
    "termination_message_path_can_be_chosen",
    sh("echo elsewhere > /last-words; exit 1", terminationMessagePath="/last-words"),
    until=failed,
    shows="main.message: elsewhere",
)
one_pod(
    "termination_message_falls_back_to_the_log_on_error",
    sh("echo broken; exit 1", terminationMessagePolicy="FallbackToLogsOnError"),
    sh("echo fine", "other", terminationMessagePolicy="FallbackToLogsOnError"),
    until=failed,
    shows="main.message: broken",
)
one_pod(
    "termination_message_keeps_its_end",
    sh("seq -s , 2000 > /dev/termination-log"),
    shows="1999,2000",
)
one_pod(
    "any_user_can_write_the_termination_message",
    sh("echo mine > /dev/termination-log", securityContext={"runAsUser": 1000}),
    shows="main.message: mine",
)
