"""Grace periods, the order of stopping, and the last status of a deleted pod."""

from tests.kubelet.lab import images
from tests.kubelet.manifests import (
    await_file,
    exec_action,
    idle,
    mount,
    record,
    sh,
    sidecar,
    volume,
)
from tests.kubelet.points import (
    event,
    gone,
    idling,
    printed,
    ready,
    recorded,
    released,
    succeeded,
)
from tests.kubelet.scenario import DOCKER, Stage, scenario
from tests.kubelet.trial import FINALIZER

STUBBORN = "trap '' TERM; echo idle; sleep 3600"


def on_term(script, signal="TERM"):
    return f"trap '{script}; exit 0' {signal}; echo idle; sleep 3600 & wait"


def delete_when_idle(trial, *containers, until=ready & idling, grace=None, **spec):
    trial.run(*containers, metadata=FINALIZER, restartPolicy="Always", **spec)
    trial.wait(until)
    trial.delete(grace=grace)


@scenario("exists: False", "journal: term", "event.Killing.main")
def a_deleted_pod_gets_term_and_goes(trial):
    trial.run(sh(on_term(record("term"))), restartPolicy="Always")
    trial.wait(ready & idling)
    trial.delete()
    trial.observe(gone)


@scenario("phase: Succeeded", "terminated Completed 0")
def a_clean_exit_on_term_succeeds(trial):
    delete_when_idle(trial, idle())
    trial.observe(released)


@scenario("phase: Failed", "terminated Error 137")
def ignoring_term_ends_in_kill(trial):
    delete_when_idle(trial, sh(STUBBORN), terminationGracePeriodSeconds=2)
    trial.observe(released)


@scenario("terminated Error 137")
def the_grace_of_the_request_beats_that_of_the_pod(trial):
    delete_when_idle(trial, sh(STUBBORN), terminationGracePeriodSeconds=600, grace=2)
    trial.observe(released)


@scenario("phase: Running", "Ready: True", "pod/phase: Succeeded")
def a_terminating_pod_runs_until_it_exits(trial):
    script = on_term(f"{record('term')}; {await_file('go')}")
    delete_when_idle(trial, sh(script), terminationGracePeriodSeconds=600)
    trial.observe(recorded("term"), label="terminating")
    trial.touch("go")
    trial.observe(released)


@scenario("journal: term", "exists: False")
def a_forced_deletion_still_sends_term(trial):
    trial.run(sh(on_term(record("term"))))
    trial.wait(ready & idling)
    trial.delete(grace=0)
    trial.observe(gone & recorded("term"))


@scenario("journal: hook\npod/journal: term\npod/journal: done", stage=Stage.QUIET)
def a_grace_of_zero_leaves_time_for_the_hook_and_term(trial):
    script = on_term(f"{record('term')}; sleep 1; {record('done')}")
    main = sh(script, lifecycle={"preStop": exec_action(record("hook"))})
    trial.run(main, terminationGracePeriodSeconds=0)
    trial.wait(ready & idling)
    trial.delete()
    trial.observe(gone & recorded("done"))


@scenario("journal: main\npod/journal: second\npod/journal: first")
def sidecars_stop_last_and_in_reverse(trial):
    sidecars = [sidecar(on_term(record(name)), name) for name in ("first", "second")]
    delete_when_idle(
        trial,
        sh(on_term(f"sleep 1; {record('main')}")),
        initContainers=sidecars,
        until=ready & idling & printed("idle", "first") & printed("idle", "second"),
    )
    trial.observe(released)


@scenario("journal: hook\npod/journal: main\npod/journal: side")
def a_sidecars_hook_does_not_wait_for_the_main_container(trial):
    hook = exec_action(f"{record('hook')}; touch /shared/hooked")
    delete_when_idle(
        trial,
        sh(on_term(f"{await_file('hooked')}; {record('main')}")),
        initContainers=[sidecar(on_term(record("side")), lifecycle={"preStop": hook})],
        until=ready & idling & printed("idle", "side"),
    )
    trial.observe(released)


@scenario("phase: Failed", "first.state: terminated Error 3")
def deletion_during_init_starts_nothing_more(trial):
    first = sh(on_term("exit 3"), "first")
    delete_when_idle(
        trial, sh(record("main")), initContainers=[first], until=printed("idle", "first")
    )
    trial.observe(released)


@scenario("phase: Failed", "ContainerStatusUnknown 137")
def a_pod_that_never_started_fails_when_deleted(trial):
    delete_when_idle(
        trial,
        idle(volumeMounts=[mount()]),
        volumes=[volume(configMap={"name": "absent"})],
        until=event("FailedMount"),
    )
    trial.observe(released)


@scenario("exists: False")
def a_finished_pod_goes_without_a_kill(trial):
    trial.run(sh("true", lifecycle={"preStop": exec_action(record("hook"))}))
    trial.wait(succeeded)
    trial.delete()
    trial.observe(gone)


@scenario("journal: usr1", on=DOCKER)
def the_images_stop_signal_is_used(trial):
    delete_when_idle(trial, sh(on_term(record("usr1"), "USR1"), image=images.STOP_SIGNAL))
    trial.observe(released)


@scenario("DisruptionTarget: True EvictionByEvictionAPI")
def an_evicted_pod_keeps_its_disruption_condition(trial):
    trial.run(idle(), metadata=FINALIZER)
    trial.wait(ready & idling)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "pod"}}
    trial.api.create(f"{trial.space.path('pods', 'pod')}/eviction", eviction)
    trial.observe(released)


@scenario("main.log: second", "main.restartCount: 0")
def a_name_can_be_used_again_at_once(trial):
    trial.run(idle())
    trial.wait(ready & idling)
    trial.delete(grace=0)
    trial.run(sh("echo second"))
    trial.observe(succeeded & event("Killing"))
