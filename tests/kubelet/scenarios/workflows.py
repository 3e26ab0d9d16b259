"""Pods in the shapes that workflow engines, meshes and node add-ons make."""

import json

from tests.kubelet.lab import images, layout
from tests.kubelet.manifests import (
    IDLE,
    await_file,
    exec_action,
    field,
    idle,
    mount,
    probe,
    record,
    serve,
    sh,
    sidecar,
    volume,
)
from tests.kubelet.points import failed, idling, printed, ready, succeeded, terminated
from tests.kubelet.scenario import DOCKER, LOCAL, Stage, one_pod, scenario

EMPTY = volume(emptyDir={})
TEMPLATE = json.dumps({"name": "step", "args": ["a\\b", "<é>"]})
UNPRINTABLE = "bell\a escape\x1b delete\x7f space\u00a0 joiner\u200d tab\t face\U0001f600\n"


def annotation_file(path):
    return volume(downwardAPI={"items": [{"path": "file", **field(path)}]})


def repeated(text, count):
    """A script that prints so many bytes of a text, over and over."""
    return f"yes {text} | tr -d '\\n' | head -c {count}"


one_pod(
    "annotations_are_quoted_as_go_quotes_them",
    sh("grep ^engine /v/file", volumeMounts=[mount()]),
    volumes=[annotation_file("metadata.annotations")],
    metadata={"annotations": {"engine/template": TEMPLATE, "engine/text": UNPRINTABLE}},
    shows=("bell\\a escape\\x1b", "space\\u00a0"),
    on=LOCAL,
)
one_pod(
    "one_annotation_is_written_as_it_is",
    sh("od -An -tx1 /v/file", volumeMounts=[mount()]),
    volumes=[annotation_file("metadata.annotations['engine/text']")],
    metadata={"annotations": {"engine/text": UNPRINTABLE}},
    shows="62 65 6c 6c 07",
    on=LOCAL,
)
one_pod(
    "steps_run_through_a_program_that_an_init_container_copied",
    *(
        {
            "name": name,
            "image": images.BUSYBOX,
            "command": ["/v/busybox", "sh", "-ec", script],
            "volumeMounts": [mount(readOnly=True)],
        }
        for name, script in {
            "main": f"{record('first')}; touch /shared/first",
            "second": f"{await_file('first')}; {record('second')}",
        }.items()
    ),
    initContainers=[sh("cp `which busybox` /v", "place", volumeMounts=[mount()])],
    volumes=[EMPTY],
    shows="journal: second",
    on=LOCAL,
)
one_pod(
    "the_results_of_many_steps_share_twelve_kibibytes",
    *(
        sh(f"{repeated('0123456789', 3500)} > /dev/termination-log", f"step-{index}")
        for index in range(4)
    ),
    initContainers=[sh(f"{repeated('abcdefg', 3500)} > /dev/termination-log", "first")],
    shows="step-3.message: 0123456789",
    on=LOCAL,
)
one_pod(
    "a_result_is_written_beside_the_engines_volumes",
    sh(
        f"echo '{TEMPLATE}' > /engine/result; stat -c %a /engine/result",
        terminationMessagePath="/engine/result",
        volumeMounts=[mount(path="/engine/results")],
    ),
    volumes=[EMPTY],
    securityContext={"runAsUser": 65532},
    shows=('main.message: {"name": "step"', "main.log: 666"),
    on=LOCAL,
)
one_pod(
    "a_failed_step_leaves_the_end_of_a_long_log",
    sh("seq 200; exit 1", terminationMessagePolicy="FallbackToLogsOnError"),
    sh(
        f"{repeated('0123456', 5000)}; echo; exit 1",
        "wide",
        terminationMessagePolicy="FallbackToLogsOnError",
    ),
    until=failed,
    shows=("main.message: 121", "wide.message: "),
    on=LOCAL,
)
one_pod(
    "an_output_keeps_long_lines_and_an_unfinished_one",
    sh(f"{repeated('0123456', 40000)}; printf '\\n\\n10%%\\r20%%\\rdone'"),
    shows="20%\rdone",
    on=LOCAL,
)
one_pod(
    "an_observer_reads_outputs_through_a_mirrored_mount",
    sh(
        "echo artifact > /work/out/file; touch /shared/done", volumeMounts=[mount(path="/work/out")]
    ),
    sh(
        f"{await_file('done')}; cat /mirror/work/out/file",
        "wait",
        volumeMounts=[mount(path="/mirror/work/out", readOnly=True)],
    ),
    volumes=[EMPTY],
    shows="wait.log: artifact",
    on=LOCAL,
)
one_pod(
    "a_checkout_is_reached_through_the_link_that_a_sync_made",
    sh("cat /dags/job.py", volumeMounts=[mount(path="/dags", subPath="repo/dags", readOnly=True)]),
    initContainers=[
        sh(
            "cd /v; mkdir -p .trees/abc/dags; echo job > .trees/abc/dags/job.py;"
            " ln -s .trees/abc repo",
            "sync",
            volumeMounts=[mount()],
        )
    ],
    volumes=[EMPTY],
    shows="main.log: job",
    on=LOCAL,
)
one_pod(
    "a_proxys_post_start_hook_holds_the_next_container",
    sh(
        await_file("done"),
        "proxy",
        lifecycle={"postStart": exec_action(f"sleep 3; {record('proxy')}")},
    ),
    sh(f"{record('main')}; touch /shared/done"),
    shows="journal: proxy\npod/journal: main",
    on=LOCAL,
)
one_pod(
    "a_job_ends_though_its_proxy_has_probes_and_a_hook",
    sh("wget -qO- http://127.0.0.1:15021/ready"),
    initContainers=[
        sidecar(
            f"echo up > /shared/ready; {serve(15021)}; {IDLE}",
            startupProbe=probe(
                {"httpGet": {"path": "ready?full=true", "port": "status"}}, failureThreshold=60
            ),
            ports=[{"name": "status", "containerPort": 15021}],
            lifecycle={"preStop": exec_action(record("drained"))},
        )
    ],
    shows=("main.log: up", "journal: drained"),
    racy=("*/event.Unhealthy",),
    on=DOCKER,
)


@scenario("main.log: 0", "main.log: READY", on=LOCAL, slow=True)
def the_first_step_waits_for_an_annotation(trial):
    script = "wc -c < /v/file; until [ -s /v/file ]; do sleep 0.3; done; cat /v/file"
    ready_file = annotation_file("metadata.annotations['engine/ready']")
    trial.run(sh(script, volumeMounts=[mount()]), volumes=[ready_file])
    trial.wait(printed("0"))
    trial.patch({"metadata": {"annotations": {"engine/ready": "READY"}}})
    trial.observe(succeeded)


@scenario("helper.restartCount: 1", "phase: Succeeded", on=DOCKER)
def a_helper_is_stopped_by_a_new_image_in_a_pod_that_never_restarts(trial):
    trial.run(sh("true"), sh(f'test -z "$FROM_IMAGE" || exit 0; {IDLE}', "helper"))
    trial.wait(terminated() & printed("idle", "helper"))
    trial.patch({"spec": {"containers": [{"name": "helper", "image": images.APP}]}})
    trial.observe(succeeded)


@scenario("second/phase: Running", on=DOCKER)
def the_host_port_of_a_plain_init_container_is_not_taken(trial):
    first = sh("true", "first", ports=[{"containerPort": 80, "hostPort": 18480}])
    for name in ("pod", "second"):
        trial.run(idle(), name=name, initContainers=[first])
        trial.observe(idling & ready, name)


@scenario(
    "large/reason: Preempting",
    "small/phase: Running",
    "critical/phase: Running",
    on=LOCAL,
    stage=Stage.ALONE,
    racy=("large/main.log",),
)
def a_critical_add_on_preempts_as_little_as_it_needs(trial):
    cores = int(trial.api.node(layout.NODE)["status"]["allocatable"]["cpu"])

    def taking(percent):
        script = IDLE.replace("exit 0", "exit 143")
        return sh(script, resources={"requests": {"cpu": f"{cores * percent * 10}m"}})

    trial.run(taking(60), name="large", restartPolicy="Always")
    trial.run(taking(20), name="small")
    trial.wait(idling & ready, "large")
    trial.wait(idling & ready, "small")
    trial.run(taking(60), name="critical", priorityClassName="system-node-critical")
    trial.observe(idling & ready, "critical")
    trial.observe(failed, "large")
    trial.observe(ready, "small")
