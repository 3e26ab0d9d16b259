"""Probes of each kind. The ports here are 82xx, since pods of `process` share the host's.

A probe either fails until the scenario lets it pass, or never fails, so that no Event depends on
whether the workload was quicker than the first probe.
"""

from tests.kubelet.lab import images, layout
from tests.kubelet.manifests import (
    IDLE,
    await_file,
    env,
    exec_action,
    idle,
    probe,
    record,
    serve,
    sh,
    sidecar,
)
from tests.kubelet.points import (
    Point,
    event,
    failed,
    idling,
    printed,
    ready,
    restarts,
    running,
    unready,
)
from tests.kubelet.scenario import one_pod, scenario

UNHEALTHY = event("Unhealthy")
GO = exec_action("test -e /shared/go")
# The probe fails only once the workload has set its trap.
DOOMED = "trap 'exit 3' TERM; touch /shared/up; sleep 3600 & wait"
FAILS_ONCE_UP = exec_action(f"{await_file('up')}; exit 1")
FLIPS = ("before/condition.Ready: False", "pod/condition.Ready: True")


def becomes_ready(trial, container, until=idling):
    trial.run(container)
    trial.observe(running() & UNHEALTHY, label="before")
    trial.touch("go")
    trial.observe(ready & until)


def etcd(port, **fields):
    """A gRPC server that starts when it is told to."""
    client, peer = f"http://0.0.0.0:{port}", f"http://127.0.0.1:{port + 1}"
    script = (
        f"{await_file('go')}; exec {layout.ETCD} --data-dir=/shared/etcd"
        f" --listen-client-urls={client} --advertise-client-urls={client}"
        f" --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}"
        f" --initial-cluster=default={peer} 2> /shared/etcd.log"
    )
    return sh(script, image=images.ETCD, **fields)


@scenario(*FLIPS, "after/condition.Ready: False")
def readiness_follows_a_command(trial):
    becomes_ready(trial, idle(readinessProbe=probe(GO, failureThreshold=1)))
    (trial.shared / "go").unlink()
    trial.observe(unready, label="after")


@scenario(*FLIPS)
def readiness_follows_an_http_status(trial):
    check = probe({"httpGet": {"port": 8201, "path": "/go"}})
    trial.run(sh(f"{serve(8201)}; {IDLE}", readinessProbe=check))
    trial.observe(idling & UNHEALTHY, label="before")
    trial.touch("go")
    trial.observe(ready)


@scenario(*FLIPS)
def readiness_follows_a_named_tcp_port(trial):
    container = sh(
        f"{await_file('go')}; {serve(8202)}; {IDLE}",
        ports=[{"name": "web", "containerPort": 8202}],
        readinessProbe=probe({"tcpSocket": {"port": "web"}}),
    )
    becomes_ready(trial, container)


@scenario(*FLIPS, "journal: kube-probe token a=b")
def an_http_probe_sends_its_headers_and_query(trial):
    handler = trial.shared / "cgi-bin/check"
    handler.parent.mkdir()
    handler.write_text(
        "#!/bin/sh\n"
        'echo "${HTTP_USER_AGENT%%/*} $HTTP_X_TOKEN $QUERY_STRING" > /shared/next\n'
        "mv /shared/next /shared/journal\n"
        "printf 'Content-Type: text/plain\\r\\n\\r\\n'\n"
    )
    handler.chmod(0o755)
    headers = [{"name": "X-Token", "value": "token"}]
    request = {"httpGet": {"port": 8203, "path": "/cgi-bin/check?a=b", "httpHeaders": headers}}
    script = f"{await_file('go')}; {serve(8203)}; {IDLE}"
    becomes_ready(trial, sh(script, readinessProbe=probe(request)))


@scenario(*FLIPS)
def readiness_follows_grpc_health(trial):
    becomes_ready(trial, etcd(8210, readinessProbe=probe({"grpc": {"port": 8210}})), running())


@scenario("main.ready: False", "witness.ready: True")
def an_unknown_grpc_service_is_not_ready(trial):
    unknown = probe({"grpc": {"port": 8212, "service": "unknown"}})
    witness = idle("witness", readinessProbe=probe({"grpc": {"port": 8212}}, successThreshold=3))
    trial.touch("go")
    trial.run(etcd(8212, readinessProbe=unknown), witness)
    serving = Point("the server to answer", lambda seen: seen.container("witness").get("ready"))
    trial.observe(serving & UNHEALTHY)


one_pod(
    "a_command_probe_expands_variables",
    idle(
        env=env(WORD="yes"),
        readinessProbe=probe({"exec": {"command": ["test", "$(WORD)", "=", "yes"]}}),
    ),
    until=ready & idling,
    shows="Ready: True",
)
one_pod(
    "a_command_probe_has_the_containers_environment_and_user",
    idle(
        env=env(WORD="yes"),
        securityContext={"runAsUser": 1000},
        readinessProbe=probe(exec_action('test "$WORD `id -u`" = "yes 1000"')),
    ),
    until=ready & idling,
    shows="Ready: True",
)
one_pod(
    "a_slow_probe_fails",
    idle(readinessProbe=probe(exec_action("sleep 5"), timeoutSeconds=1, periodSeconds=3)),
    until=idling & UNHEALTHY,
    shows="Ready: False",
)
one_pod(
    "no_probe_runs_during_the_initial_delay",
    idle(readinessProbe=probe(exec_action(record("probed")), initialDelaySeconds=600)),
    until=idling,
    shows=("Ready: False", "main.started: True"),
)
one_pod(
    "a_failed_liveness_probe_kills_the_container",
    sh(DOOMED, livenessProbe=probe(FAILS_ONCE_UP, failureThreshold=1)),
    until=failed,
    shows=("terminated Error 3", "event.Killing.main"),
)
one_pod(
    "a_failed_liveness_probe_restarts_after_pre_stop",
    sh(
        f"trap 'exit 0' TERM; touch /shared/up; {IDLE}",
        livenessProbe=probe(
            exec_action(f"{await_file('up')}; test -e /shared/journal"), failureThreshold=1
        ),
        lifecycle={"preStop": exec_action(record("hook"))},
    ),
    restartPolicy="Always",
    until=restarts(1) & ready & idling,
    shows="journal: hook",
)
one_pod(
    "a_probe_has_its_own_grace_period",
    sh(
        f"if [ -e /shared/up ]; then {IDLE}; fi; trap '' TERM; touch /shared/up; sleep 3600",
        livenessProbe=probe(
            exec_action(f"{await_file('up')}; ! mkdir /shared/failed-once"),
            failureThreshold=1,
            terminationGracePeriodSeconds=1,
        ),
    ),
    restartPolicy="Always",
    terminationGracePeriodSeconds=600,
    until=restarts(1) & ready & idling,
    shows="lastState: terminated Error 137",
)
one_pod(
    "a_failed_startup_probe_kills_the_container",
    sh(DOOMED, startupProbe=probe(FAILS_ONCE_UP, failureThreshold=2)),
    until=failed,
    shows="terminated Error 3",
)
one_pod(
    "a_probe_of_an_unknown_port_counts_neither_way",
    idle(livenessProbe=probe({"tcpSocket": {"port": "nope"}}, failureThreshold=1)),
    until=ready & idling & UNHEALTHY,
    shows=("main.state: running", "event.Unhealthy: Warning"),
)
one_pod(
    "an_unready_sidecar_makes_the_pod_unready",
    idle(),
    initContainers=[sidecar(readinessProbe=probe(GO))],
    until=idling & printed("idle", "side") & UNHEALTHY,
    shows=("main.ready: True", "Ready: False"),
)


@scenario("before/main.started: False", "main.restartCount: 0", *FLIPS)
def a_startup_probe_holds_the_others(trial):
    container = idle(
        startupProbe=probe(GO, failureThreshold=300), livenessProbe=probe(GO, failureThreshold=1)
    )
    trial.run(container)
    trial.observe(idling & UNHEALTHY, label="before")
    trial.touch("go")
    trial.observe(ready)
