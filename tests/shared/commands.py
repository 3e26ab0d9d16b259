"""Commands in a running container: those of probes, and those of `kubectl exec`."""

from tests.support.space import status_of
from tests.support.waiting import until

SCRATCH = {"volumes": [{"name": "s", "emptyDir": {}}]}
IN_SCRATCH = {"workingDir": "/s", "volumeMounts": [{"name": "s", "mountPath": "/s"}]}
AWAIT_GO = "until [ -e go ]; do sleep 0.1; done"


def test_a_missing_command_is_an_error_and_no_output_or_verdict(host):
    probe = {"exec": {"command": ["absent"]}, "periodSeconds": 1, "timeoutSeconds": 20}
    host.run(host.idler(livenessProbe=probe | {"failureThreshold": 1}))
    until(lambda: sum(e["count"] for e in host.space.events("Unhealthy")) >= 2, "two tries")
    assert not host.space.events("Killing")
    assert status_of(host.space.pod())["restartCount"] == 0
    done = host.kubectl("exec", "p", "--", "absent")
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"absent" in done.stderr


def test_exec_works_while_post_start_runs_and_knows_the_terminal(host):
    hook = {"postStart": {"exec": {"command": ["sh", "-c", AWAIT_GO]}}}
    host.run(host.idler(lifecycle=hook, tty=True, **IN_SCRATCH), **SCRATCH)
    release = ("exec", "p", "--", "sh", "-c", "touch go; echo $TERM")
    assert until(lambda: host.kubectl(*release).stdout, "an exec") == b"xterm\n"
    host.space.wait_ready()


def test_a_job_in_its_own_session_outlives_kubectl(host):
    def commands():
        return [" ".join(process.info["cmdline"] or ()) for process in host.processes()]

    host.run(host.idler(**IN_SCRATCH), **SCRATCH)
    host.space.wait_ready()
    job = f"touch begun; {AWAIT_GO}; touch finished"
    script = f"setsid sh -c '{job}' > /dev/null 2>&1 & sleep 599; true"
    kubectl = host.begin("exec", "p", "--", "sh", "-c", script)
    until(lambda: b"begun" in host.kubectl("exec", "p", "--", "ls").stdout, "the job")
    kubectl.kill()
    until(lambda: "sleep 599" not in commands(), "the command's end")
    host.kubectl("exec", "p", "--", "touch", "go", check=True)
    until(lambda: b"finished" in host.kubectl("exec", "p", "--", "ls").stdout, "the job's end")
