"""What an engine or an HTTP library would do its own way: mounts, requests, logs and execs."""

import re
import subprocess

from tests.kubelet.lab import layout
from tests.kubelet.manifests import (
    IDLE,
    await_file,
    exec_action,
    idle,
    mount,
    probe,
    record,
    sh,
    shell,
    volume,
)
from tests.kubelet.points import event, idling, printed, ready, recorded, succeeded
from tests.kubelet.scenario import DOCKER, LOCAL, one_pod, scenario
from tests.support.engines import run
from tests.support.raw_http import HANGING_BODY, LARGE_HEADER, raw_server, redirect

SCRATCH = [volume(emptyDir={})]
UNHEALTHY = event("Unhealthy")
ODD_OUTPUT = r"head -c 40000 /dev/zero | tr '\0' x; printf '\ncaf\351\ndos\r\nlast\n'"


def get(server, path="/", **fields):
    return {"httpGet": {"host": layout.NODE_IP, "port": server.port, "path": path, **fields}}


def headers(*pairs):
    return [{"name": name, "value": value} for name, value in pairs]


one_pod(
    "containers_have_different_sub_paths_of_one_volume",
    sh("touch /v/mine; ls /v", volumeMounts=[mount(subPath="data")]),
    sh("touch /v/other; ls /v", "metrics", volumeMounts=[mount(subPath="tmp")]),
    volumes=SCRATCH,
    shows=("main.log: mine", "metrics.log: other"),
)
one_pod(
    "a_sub_path_is_mounted_beside_a_writer_of_the_whole",
    sh(
        "until [ -e /v/a/b/file ]; do sleep 0.3; done; cat /v/a/b/file",
        "whole",
        volumeMounts=[mount()],
    ),
    sh("echo seen > /v/new; mv /v/new /v/file", volumeMounts=[mount(subPath="a/b")]),
    volumes=SCRATCH,
    shows="whole.log: seen",
)
one_pod(
    "the_hosts_root_can_be_mounted",
    sh("ls -d /v/etc", volumeMounts=[mount(readOnly=True)]),
    volumes=[volume(hostPath={"path": "/"})],
    shows="main.log: /v/etc",
    on=DOCKER,
)
one_pod(
    "a_tiny_memory_limit_is_enough_for_a_shell",
    sh("echo ran", resources={"limits": {"memory": "5Mi"}}),
    shows="main.log: ran",
    on=DOCKER,
)
one_pod(
    "a_liveness_command_that_is_missing_kills_nothing",
    idle(
        livenessProbe=probe({"exec": {"command": ["no-such-command"]}}, failureThreshold=1),
    ),
    until=ready & idling & UNHEALTHY,
    shows=("main.state: running", "event.Unhealthy: Warning"),
)


@scenario("page: served", on=DOCKER)
def port_forward_reaches_the_pods_loopback(trial):
    (trial.shared / "page").write_text("served")
    trial.run(sh(f"httpd -p 127.0.0.1:80 -h /shared; {IDLE}"))
    trial.wait(ready & idling)
    command = trial.kubectl_command("port-forward", "--address=127.0.0.1", "pod", ":80")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forward:
        try:
            port = re.search(r":(\d+) ->", forward.stdout.readline())[1]
            trial.note("page", run("busybox", "wget", "-qO-", f"http://127.0.0.1:{port}/page"))
        finally:
            forward.kill()


@scenario("User-Agent: kube-probe/1.34", "User-Agent: kube-lifecycle/1.34")
def probes_and_hooks_send_these_bytes(trial):
    own = headers(("x-b", "1"), ("X-A", "2"), ("x-b", "3"), ("Accept", ""), ("Host", "site"))
    with raw_server(layout.NODE_IP, {"/old": redirect("/new")}) as server:
        container = idle(
            lifecycle={"postStart": get(server, "hook")},
            startupProbe=probe(get(server, "/a b/../é?q=%7e&r=a+b#part", httpHeaders=own)),
            livenessProbe=probe(get(server, "/%7euser/./a%2Fb[1]")),
            readinessProbe=probe(get(server, "/old")),
        )
        trial.run(container)
        trial.wait(ready)
        trial.until(lambda: len(set(server.requests)) >= 5, "every request")
        trial.note("requests", "".join(map(repr, sorted(set(server.requests)))))
        trial.delete(grace=1)


@scenario("large.ready: True", "main.ready: False", "main.state: running", "away.ready: True")
def probes_judge_odd_answers(trial):
    answers = {"/large": LARGE_HEADER, "/hangs": HANGING_BODY, "/away": redirect("//other.invalid")}
    with raw_server(layout.NODE_IP, answers) as server:
        hangs = probe(get(server, "/hangs"), timeoutSeconds=3, failureThreshold=1)
        trial.run(
            idle(readinessProbe=hangs, livenessProbe=hangs),
            idle("large", readinessProbe=probe(get(server, "/large"))),
            idle("away", readinessProbe=probe(get(server, "/away"))),
        )
        everywhere = idling & printed("idle", "large") & printed("idle", "away")
        trial.observe(everywhere & UNHEALTHY & event("ProbeWarning"))


@scenario("requests: ['GET / HTTP/1.1", "Ready: True")
def an_https_hook_falls_back_to_http(trial):
    with raw_server(layout.NODE_IP) as server:
        secret = headers(("Authorization", "secret"))
        hook = get(server, scheme="HTTPS", httpHeaders=secret)
        trial.run(idle(lifecycle={"postStart": hook}))
        trial.observe(ready & idling)
        trial.note("requests", server.requests)


@scenario(r"main: b'<40000>\ncaf\xe9\ndos\nlast\n'", r"terminal: b'<40000>\ncaf\xe9\ndos\r\n")
def logs_keep_long_lines_and_any_bytes(trial):
    trial.run(sh(ODD_OUTPUT), sh(f"{ODD_OUTPUT}; sleep 1", "terminal", tty=True))
    trial.wait(succeeded)
    for name in ("main", "terminal"):
        log = subprocess.check_output(trial.kubectl_command("logs", "pod", "-c", name))
        trial.note(name, re.sub(b"x{9,}", lambda found: b"<%d>" % len(found[0]), log))


@scenario("term: xterm", "missing: exit 1")
def exec_has_the_terminal_type_and_prints_no_error_as_output(trial):
    trial.run(idle(tty=True))
    trial.wait(ready & idling)
    trial.note("term", trial.kubectl("exec", "pod", "--", *shell("echo $TERM")))
    trial.note("missing", trial.kubectl("exec", "pod", "--", "no-such-command"))


@scenario("exec: inside", "Ready: True")
def exec_works_while_post_start_runs(trial):
    hook = exec_action(f"{record('hook')}; {await_file('go')}")
    trial.run(idle(lifecycle={"postStart": hook}))
    trial.wait(recorded("hook"))
    trial.until(lambda: trial.space.pod("pod")["status"].get("containerStatuses"), "a status")
    trial.note("exec", trial.kubectl("exec", "pod", "--", *shell("echo inside")))
    trial.touch("go")
    trial.observe(ready & idling)


@scenario("journal: finished", on=LOCAL)
def a_job_in_its_own_session_outlives_kubectl(trial):
    trial.run(idle())
    trial.wait(ready & idling)
    job = f"{record('begun')}; {await_file('go')}; {record('finished')}"
    script = f"setsid busybox sh -c '{job}' > /dev/null 2>&1 & sleep 600"
    with subprocess.Popen(trial.kubectl_command("exec", "pod", "--", *shell(script))) as kubectl:
        trial.wait(recorded("begun"))
        kubectl.kill()
    trial.observe(ready, label="before")
    trial.touch("go")
    trial.observe(recorded("finished"))
