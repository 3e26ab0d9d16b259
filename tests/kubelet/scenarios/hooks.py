"""postStart and preStop. The ports here are 81xx, since pods of `process` share the host's."""

from tests.kubelet.lab.nodes import HTTP_CLIENT_DEFAULT_TIMEOUT
from tests.kubelet.manifests import IDLE, await_file, exec_action, idle, record, serve, sh, sidecar
from tests.kubelet.points import event, failed, idling, printed, ready, recorded, released
from tests.kubelet.scenario import Stage, one_pod, scenario
from tests.kubelet.trial import FINALIZER

UNTIL_TERM = f"trap '{record('term')}; exit 0' TERM; echo idle; sleep 3600 & wait"


def write_handler(trial, script):
    """What `serve` runs for /cgi-bin/hook."""
    path = trial.shared / "cgi-bin/hook"
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{script}\nprintf 'Content-Type: text/plain\\r\\n\\r\\n'\n")
    path.chmod(0o755)


def stop_with(trial, hook, script=UNTIL_TERM, **spec):
    trial.run(sh(script, lifecycle={"preStop": hook}), metadata=FINALIZER, **spec)
    trial.wait(ready & idling)
    trial.delete()
    trial.observe(released)


one_pod(
    "post_start_runs_a_command",
    idle(lifecycle={"postStart": exec_action(record("hook"))}),
    until=ready & idling,
    shows="journal: hook",
)
one_pod(
    "a_failed_post_start_kills_the_container",
    sh(
        "trap 'exit 6' TERM; touch /shared/up; sleep 3600 & wait",
        lifecycle={"postStart": exec_action(f"{await_file('up')}; exit 1")},
    ),
    until=failed,
    shows=("event.FailedPostStartHook: Warning", "terminated Error 6"),
)


# A kubelet writes no status at all while the hook runs, so it shows these facts only afterwards.
UNWRITTEN = ("held/podIP", "held/main.containerID", "held/condition.PodReadyToStartContainers")


@scenario("held/phase: Pending", "pod/condition.Ready: True", racy=UNWRITTEN)
def a_container_is_not_running_until_post_start_ends(trial):
    hook = exec_action(f"{record('hook')}; {await_file('go')}")
    trial.run(idle(lifecycle={"postStart": hook}))
    trial.observe(recorded("hook"), label="held")
    trial.touch("go")
    trial.observe(ready & idling)


@scenario("journal: hook", racy=("*/event.Unhealthy",))
def post_start_makes_a_request(trial):
    write_handler(trial, record("hook"))
    started = {"exec": {"command": ["test", "-e", "/shared/up"]}, "periodSeconds": 1}
    server = sidecar(
        f"{serve(8101)}; touch /shared/up; {IDLE}",
        startupProbe=started | {"timeoutSeconds": 20, "failureThreshold": 60},
    )
    hook = {"httpGet": {"port": 8101, "path": "/cgi-bin/hook"}}
    trial.run(idle(lifecycle={"postStart": hook}), initContainers=[server])
    trial.observe(ready & idling & printed("idle", "side"))


@scenario("journal: hook\npod/journal: term")
def pre_stop_runs_a_command_before_term(trial):
    stop_with(trial, exec_action(f"sleep 1; {record('hook')}"))


@scenario("journal: hook\npod/journal: term")
def pre_stop_makes_a_request_before_term(trial):
    write_handler(trial, record("hook"))
    hook = {"httpGet": {"port": 8102, "path": "/cgi-bin/hook"}}
    stop_with(trial, hook, f"{serve(8102)}; {UNTIL_TERM}")


@scenario("journal: hook\npod/journal: term", slow=True)
def only_the_grace_period_limits_a_pre_stop_request(trial):
    write_handler(trial, f"sleep {2 * HTTP_CLIENT_DEFAULT_TIMEOUT}; {record('hook')}")
    hook = {"httpGet": {"port": 8103, "path": "/cgi-bin/hook"}}
    stop_with(trial, hook, f"{serve(8103)}; {UNTIL_TERM}", terminationGracePeriodSeconds=600)


@scenario("slept: True", "journal: term")
def pre_stop_sleeps(trial):
    trial.run(sh(UNTIL_TERM, lifecycle={"preStop": {"sleep": {"seconds": 4}}}), metadata=FINALIZER)
    trial.wait(ready & idling)
    trial.touch("deleted")
    trial.delete()
    trial.observe(released)
    deleted, term = ((trial.shared / name).stat().st_mtime for name in ("deleted", "journal"))
    trial.note("slept", term - deleted >= 3.9)


@scenario("event.FailedPreStopHook: Warning", "journal: term")
def a_failed_pre_stop_does_not_prevent_term(trial):
    trial.run(sh(UNTIL_TERM, lifecycle={"preStop": exec_action("exit 1")}), metadata=FINALIZER)
    trial.wait(ready & idling)
    trial.delete()
    trial.observe(released & event("FailedPreStopHook"))


# The kubelet reports the hook as failed if it sees the hook die along with the container.
@scenario("journal: term", stage=Stage.QUIET, racy=("*/event.FailedPreStopHook",))
def a_hanging_pre_stop_is_cut_off_by_the_grace_period(trial):
    stop_with(trial, exec_action("sleep 3600"), terminationGracePeriodSeconds=3)
