"""kubectl debug, exec, attach and logs."""

import os
import pty
import subprocess

from tests.kubelet.lab import images
from tests.kubelet.manifests import IDLE, env, idle, mount, sh, shell
from tests.kubelet.points import idling, printed, ready, released, succeeded, terminated
from tests.kubelet.scenario import DOCKER, scenario
from tests.kubelet.trial import FINALIZER

DEBUG = ["debug", "pod", f"--image={images.BUSYBOX}", "--container=debug", "--profile=baseline"]


def start(trial, main=None, **spec):
    trial.run(main or idle(), **spec)
    trial.wait(ready & idling)


def add_ephemeral(trial, script, **fields):
    container = sh(script, "debug", **fields)
    trial.patch({"spec": {"ephemeralContainers": [container]}}, subresource="ephemeralcontainers")


@scenario("debug.state: terminated Error 3", "debug.log: hello", "Ready: True")
def debug_adds_a_container_that_never_restarts(trial):
    start(trial, restartPolicy="Always")
    trial.note("kubectl", trial.kubectl(*DEBUG, "--", *shell("echo hello; exit 3")))
    trial.observe(terminated("debug"))


@scenario("debug.log: terminal got hello", "answered: True")
def debug_attaches_a_terminal(trial):
    start(trial)
    script = "test -t 0; read word; echo terminal got $word"
    command = trial.kubectl_command(*DEBUG, "-it", "--", *shell(script))
    ours, theirs = pty.openpty()
    try:
        os.write(ours, b"hello\n")
        done = subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, timeout=60)
        trial.note("answered", b"terminal got hello" in os.read(ours, 2**16))
        trial.note("exit", done.returncode)
    finally:
        os.close(ours)
        os.close(theirs)
    trial.observe(terminated("debug"))


@scenario("debug.log: MARK=target", on=DOCKER)
def debug_sees_the_pids_of_its_target(trial):
    start(trial, idle(env=env(MARK="target")))
    script = "tr '\\0' '\\n' < /proc/1/environ | grep MARK"
    trial.note("kubectl", trial.kubectl(*DEBUG, "--target=main", "--", *shell(script)))
    trial.observe(terminated("debug"))


@scenario("debug.log: note word")
def an_ephemeral_container_has_mounts_and_variables(trial):
    trial.touch("note")
    start(trial)
    add_ephemeral(trial, "echo `ls /shared` $A", env=env(A="word"), volumeMounts=[mount("shared")])
    trial.observe(terminated("debug"))


@scenario("running/debug.state: running", "pod/debug.state: terminated", "event.Killing.debug")
def an_ephemeral_container_is_stopped_with_its_pod(trial):
    start(trial, metadata=FINALIZER)
    add_ephemeral(trial, IDLE)
    trial.observe(printed("idle", "debug"), label="running")
    trial.delete()
    trial.observe(released)


@scenario("exec: word /shared typed", "exit 4")
def exec_passes_input_environment_and_exit_code(trial):
    start(trial, idle(env=env(A="word"), workingDir="/shared"))
    command = shell("echo $A $PWD `cat`; exit 4")
    trial.note("exec", trial.kubectl("exec", "-i", "pod", "--", *command, stdin="typed"))
    trial.observe(ready)


@scenario("main.log: got typed")
def attach_ends_an_input_that_is_given_once(trial):
    start(trial, sh("echo idle; echo got `cat`", stdin=True, stdinOnce=True))
    trial.kubectl("attach", "-i", "pod", stdin="typed\n")
    trial.observe(succeeded)


@scenario("tail: 4\nnote/tail: 5", "limit: 1\nnote/limit: 2", "other.log: error")
def logs_can_be_cut(trial):
    trial.run(sh("seq 5"), sh("echo error >&2", "other"))
    trial.observe(succeeded)
    trial.note("tail", trial.kubectl("logs", "pod", "-c", "main", "--tail=2"))
    trial.note("limit", trial.kubectl("logs", "pod", "-c", "main", "--limit-bytes=4"))
