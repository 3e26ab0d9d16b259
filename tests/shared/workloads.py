"""Real containers get their arguments, volumes, probes, hooks and users, and end as they should."""

import base64

from tests.support.api import condition
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until

AWKWARD = "a 'b' \"c\" $HOME `d` \\e\n\tf é 日本 🙂 ;&|*"
SCRATCH = [{"name": "scratch", "emptyDir": {}}]


def mount(name, path=None, **more):
    return {"name": name, "mountPath": path or f"/{name}", **more}


def test_arguments_and_variables_arrive_byte_for_byte_and_the_agents_do_not(host):
    main = host.sh('printf "%s|%s|%s" "$0" "$V" "${AGENTS_OWN-unset}"', args=[AWKWARD])
    assert (
        host.output(main | {"env": [{"name": "V", "value": AWKWARD}]})
        == f"{AWKWARD}|{AWKWARD}|unset"
    )


def test_every_kind_of_volume_is_read_and_updated_live(host):
    space, shared = host.space, host.directory / "shared"
    shared.mkdir()
    (shared / "file").write_text("host")
    space.create("configmaps", "c", data={"a": "one", "b": "gone"}, binaryData={"bin": "AP8="})
    space.create("secrets", "s", stringData={"key": "secret"})
    name = {"path": "in/name", "fieldRef": {"fieldPath": "metadata.name"}}
    volumes = [
        *SCRATCH,
        {"name": "config", "configMap": {"name": "c"}},
        {"name": "secret", "secret": {"secretName": "s", "defaultMode": 0o400}},
        {"name": "down", "downwardAPI": {"items": [name]}},
        {"name": "both", "projected": {"sources": [{"secret": {"name": "s"}}]}},
        {"name": "host", "hostPath": {"path": str(shared), "type": "Directory"}},
    ]
    mounts = [
        *(mount(volume["name"]) for volume in volumes[:4]),
        mount("both", "/config/nested"),
        mount("host", "/etc/new/place", readOnly=True),
        mount("config", "/etc/single", subPath="a"),
        mount("scratch", "/part", subPath="made/here"),
    ]
    script = """
        cat /config/a /secret/key /down/in/name /config/nested/key /etc/new/place/file /etc/single
        echo; base64 /config/bin; stat -Lc %a /secret/key
        echo x > /part/f; cat /scratch/made/here/f
        for d in /config /etc/new/place; do touch $d/f 2>/dev/null || echo sealed; done
        cat /var/run/secrets/kubernetes.io/serviceaccount/namespace; echo
        until [ "$(cat /config/a)" = two ] && [ ! -L /config/b ]; do sleep 0.1; done; echo updated
    """
    host.start({"full_resync_period": "300ms"}, allowHostPath=True)
    host.run(host.sh(script, volumeMounts=mounts), volumes=volumes, restartPolicy="Never")
    space.wait_ready()
    until(lambda: space.name in host.logs(), "the first reading")
    assert [oct(path.stat().st_mode)[-3:] for path in (host.state, host.state / "pods")] == [
        "700"
    ] * 2
    space.api.patch(space.path("configmaps", "c"), {"data": {"a": "two", "b": None}})
    space.wait_phase("Succeeded")
    assert host.logs().split() == [
        *("onesecretpsecrethostone", base64.b64encode(b"\0\xff").decode(), "400", "x"),
        *("sealed", "sealed", space.name, "updated"),
    ]


def test_a_sub_path_cannot_lead_out_of_its_volume(host):
    trap = host.sh("ln -s /etc /scratch/out", "trap", volumeMounts=[mount("scratch")])
    main = host.sh("true", volumeMounts=[mount("scratch", "/in", subPath="out")])
    host.run(main, initContainers=[trap], volumes=SCRATCH)
    pod = host.space.wait_reason("CreateContainerConfigError")
    assert "leads out of volume" in waiting(pod)["message"]


def test_init_containers_run_in_order_and_a_sidecar_lets_its_job_finish(host):
    def step(name, script=""):
        return host.sh(
            f"echo {name} >> /scratch/order; {script}", name, volumeMounts=[mount("scratch")]
        )

    probe = {"exec": {"command": ["grep", "side", "/scratch/order"]}, "periodSeconds": 1}
    side = step("side", "trap exit TERM; sleep 600 & wait") | {
        "restartPolicy": "Always",
        "startupProbe": probe,
    }
    pod = {
        "initContainers": [step("first"), side, step("second")],
        "containers": [step("main", "cat /scratch/order")],
        "volumes": SCRATCH,
        "restartPolicy": "Never",
    }
    host.start()
    host.space.workload("jobs", "job", pod)
    until(lambda: host.space.get("jobs", "job")["status"].get("succeeded"), "the Job")
    assert host.logs(pod="job/job").split() == ["first", "side", "second", "main"]


def test_exit_codes_and_termination_messages(host):
    host.run(
        host.sh("printf why > /dev/termination-log; exit 7", "file"),
        host.sh("seq 100; exit 255", "log", terminationMessagePolicy="FallbackToLogsOnError"),
        host.sh("sleep 600 & setsid sleep 600 & sleep 0.2", "parent"),
        restartPolicy="Never",
    )
    pod = host.space.wait_phase("Failed")
    ends = [terminated(pod, name) for name in ("file", "log", "parent")]
    assert [end["exitCode"] for end in ends] == [7, 255, 0]
    assert ends[0]["message"] == "why"
    assert ends[1]["message"].split() == [str(n) for n in range(21, 101)]
    until(lambda: not host.processes(), "the children to end with their container")


def test_readiness_goes_both_ways_and_liveness_kills(host, port):
    quick = {"periodSeconds": 1, "failureThreshold": 1, "timeoutSeconds": 5}
    main = host.idler(
        f"touch alive; {host.serve(port)} &",
        workingDir="/scratch",
        volumeMounts=[mount("scratch")],
        ports=[{"name": "web", "containerPort": port}],
        startupProbe={"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 30},
        readinessProbe={"httpGet": {"port": "web", "path": "/ready"}, **quick},
        livenessProbe={"exec": {"command": ["test", "-e", "alive"]}, **quick},
    )
    host.run(main, volumes=SCRATCH)
    space = host.space
    until(lambda: any("status 404" in e["message"] for e in space.events("Unhealthy")), "a probe")
    assert not status_of(space.pod())["ready"]
    host.kubectl("exec", "p", "--", "touch", "ready", check=True)
    space.wait_ready()
    host.kubectl("exec", "p", "--", "rm", "ready", check=True)
    pod = space.wait(lambda pod: condition(pod)["status"] == "False", "not Ready")
    assert status_of(pod)["restartCount"] == 0
    host.kubectl("exec", "p", "--", "rm", "alive")
    space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "a restart")
    assert (
        "liveness probe failed" in until(lambda: space.events("Killing"), "the Event")[0]["message"]
    )


def test_hooks_by_exec_and_by_http_are_seen_in_a_helper_pods_log(host, port):
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    serving = f"{host.serve(port)} &"
    host.run(host.idler(serving, readinessProbe=probe), name="helper")
    address = host.space.wait_ready("helper")["status"]["podIP"]
    hooks = {"postStart": "/post", "preStop": "/pre"}
    by_exec = {k: {"exec": {"command": host.fetch(port, f"{v}-exec")}} for k, v in hooks.items()}
    by_http = {
        k: {"httpGet": {"host": address, "port": port, "path": f"{v}-http"}}
        for k, v in hooks.items()
    }
    host.run(host.idler(name="a", lifecycle=by_exec), host.idler(name="b", lifecycle=by_http))

    def seen():
        log = host.logs(pod="helper")
        return [
            path for path in ("/post-exec", "/post-http", "/pre-exec", "/pre-http") if path in log
        ]

    host.space.wait_ready()
    until(lambda: seen() == ["/post-exec", "/post-http"], "both postStart hooks")
    host.space.delete()
    host.space.wait_gone()
    assert len(seen()) == 4


def test_term_comes_first_and_kill_after_the_grace_period(host):
    stubborn = host.sh("trap 'echo TERM' TERM; echo up; while true; do sleep 0.1; done")
    host.run(stubborn, metadata={"finalizers": ["example.com/hold"]})
    host.space.wait_ready()
    until(lambda: "up" in host.logs(), "the trap")
    follow = host.begin("logs", "-f", "p")
    assert follow.stdout.readline() == b"up\n"
    host.space.delete(grace=3)
    assert follow.communicate(timeout=30)[0] == b"TERM\n"
    assert terminated(host.space.wait_phase("Failed"))["exitCode"] == 137
    host.space.api.patch(host.space.path("pods", "p"), {"metadata": {"finalizers": None}})


def test_workloads_outlive_the_agent(host):
    space, shared = host.space, host.directory / "shared"
    volumes = [{"name": "shared", "hostPath": {"path": str(shared)}}]
    mounts = {"volumeMounts": [mount("shared")]}
    host.start(allowHostPath=True)
    host.run(host.idler("mkdir /shared/once && exit 1", **mounts), volumes=volumes)
    ends = "until [ -e /shared/go ]; do sleep 0.1; done; echo last words; rm /shared/go; exit 42"
    host.run(host.sh(ends, **mounts), name="ends", volumes=volumes, restartPolicy="Never")
    host.run(host.idler(), name="orphan")
    before = space.wait(
        lambda p: status_of(p).get("restartCount") and status_of(p)["ready"], "a restart"
    )
    space.wait_ready("ends")
    space.wait_ready("orphan")

    host.agent.kill()
    space.delete("orphan", grace=0)
    (shared / "go").touch()
    until(lambda: not (shared / "go").exists(), "the container to end")
    host.start()
    assert terminated(space.wait_phase("Failed", "ends"))["exitCode"] == 42
    assert host.logs(pod="ends") == "last words\n"
    until(lambda: len(list(host.state.glob("pods/*"))) == 2, "the orphan to go")
    assert space.pod()["status"] == before["status"]
    assert host.kubectl("exec", "p", "--", "echo", "here").stdout == b"here\n"


def test_guards_and_missing_features_are_named_and_nothing_runs(host):
    def secured(**context):
        return host.idler(securityContext=context)

    nfs = {"name": "v", "nfs": {"server": "example.invalid", "path": "/"}}
    cases = {
        "allowHostPath": (host.idler(), {"volumes": [{"name": "v", "hostPath": {"path": "/"}}]}),
        "allowPrivileged": (secured(privileged=True), {}),
        "NET_ADMIN": (secured(capabilities={"add": ["net_admin"]}), {}),
        "hostPID needs": (host.idler(), {"hostPID": True}),
        "nfs volumes": (host.idler(), {"volumes": [nfs]}),
        "hostUsers": (host.idler(), {"hostUsers": False}),
    }
    for at, (words, (main, spec)) in enumerate(cases.items()):
        host.run(main, name=f"p{at}", **spec)
        assert words in waiting(host.space.wait(waiting, "a refusal", f"p{at}"))["message"]
    until(lambda: len(host.space.events("Refused")) == 5, "an Event for each")
    host.agent.kill()
    host.start(namespaces="default, other")
    host.run(host.idler())
    assert "`namespaces`" in waiting(host.space.wait_reason("Refused"))["message"]
    assert not host.processes() + host.containers() + list(host.state.glob("*/*"))


def test_users_are_honoured_or_refused(host, is_root):
    host.run(host.idler(securityContext={"runAsNonRoot": True}), name="unnamed")
    if is_root:
        pod = host.space.wait(lambda pod: waiting(pod).get("message"), "a refusal", "unnamed")
        assert "runAsNonRoot" in waiting(pod)["message"]
    host.space.create("secrets", "s", stringData={"key": "secret"})
    main = host.sh("id -u; id -g; cat /s/key > /dev/stdout", volumeMounts=[mount("s")])
    spec = {
        "securityContext": {"runAsUser": 54321, "runAsGroup": 4321, "fsGroup": 99},
        "volumes": [{"name": "s", "secret": {"secretName": "s", "defaultMode": 0o400}}],
    }
    if is_root:
        assert host.output(main, **spec).split() == ["54321", "4321", "secret"]
    else:
        host.run(main, **spec)
        assert "root agent" in waiting(host.space.wait_reason("Refused"))["message"]


def test_a_read_only_root_is_so(host):
    main = host.sh("touch -a /bin 2>&1; true", securityContext={"readOnlyRootFilesystem": True})
    assert "Read-only" in host.output(main)
