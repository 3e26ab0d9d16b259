"""What agents, build pods and operators' pods rely on around their own volumes."""

import json

from tests.kubelet.lab import images, layout
from tests.kubelet.manifests import (
    HOST_SHARED,
    IDLE,
    config_map,
    count_runs,
    env,
    mount,
    secret,
    serve,
    sh,
    volume,
)
from tests.kubelet.points import idling, ready
from tests.kubelet.scenario import DOCKER, LOCAL, one_pod, scenario

EMPTY = volume(emptyDir={})
CONFIG = volume("config", configMap={"name": "config"})
ACCESS = "stat -L -c '%n %F %a %u:%g'"
MIB = 2**20

one_pod(
    "the_nodes_files_have_their_modes_under_a_read_only_root",
    sh(
        "for file in /etc/hosts /etc/resolv.conf /etc/hostname /dev/termination-log /dev/shm; do"
        " stat -c '%n %a %u:%g' $file; touch $file 2> /dev/null || echo read-only; done; umask",
        securityContext={"readOnlyRootFilesystem": True},
    ),
    shows="/dev/termination-log 666",
    on=DOCKER,
)
one_pod(
    "a_volume_for_pid_files_holds_the_tokens_mount_point",
    sh(
        "touch /var/run/app.pid; ls /var/run /var/run/secrets/*/*",
        volumeMounts=[mount(path="/var/run")],
    ),
    volumes=[EMPTY],
    automountServiceAccountToken=True,
    shows="main.log: token",
    on=DOCKER,
)
one_pod(
    "of_two_mounts_whose_paths_differ_by_a_slash_the_later_counts",
    sh("ls /app", volumeMounts=[mount(path="/app"), mount("config", "/app/")]),
    volumes=[EMPTY, CONFIG],
    given=[config_map(a="1")],
    shows="main.log: a",
    on=LOCAL,
)
one_pod(
    "a_sub_path_that_names_no_key_is_an_empty_directory",
    sh(
        f"{ACCESS} /app/extra; ls -A /app/extra",
        volumeMounts=[mount("config", "/app/extra", subPath="no")],
    ),
    volumes=[CONFIG],
    given=[config_map(a="1")],
    shows="/app/extra directory",
    on=LOCAL,
)
one_pod(
    "a_launcher_gets_private_keys_and_hidden_files_in_its_home",
    sh(
        f"cd /home/app/.ssh; {ACCESS} . .config keys id_ecdsa keys/own; cat keys/own",
        volumeMounts=[mount(path="/home/app/.ssh")],
    ),
    volumes=[
        volume(
            secret={
                "secretName": "secret",
                "defaultMode": 0o600,
                "items": [
                    {"key": "key", "path": path} for path in (".config", "id_ecdsa", "./keys//own")
                ],
            }
        )
    ],
    given=[secret(key="private")],
    shows="id_ecdsa regular file 600",
    on=DOCKER,
)
one_pod(
    "a_log_shipper_mounts_a_file_and_a_new_part_of_the_node",
    sh(
        f"{ACCESS} /app/id /app/state; cat /app/id",
        volumeMounts=[
            mount("id", "/app/id", readOnly=True),
            mount("shared", "/app/state", subPath="shipper/state"),
        ],
    ),
    initContainers=[sh("echo machine >> /shared/id", "first")],
    volumes=[volume("id", hostPath={"path": f"{HOST_SHARED}/id", "type": "FileOrCreate"})],
    shows="main.log: machine",
    on=LOCAL,
)
one_pod(
    "a_build_container_waits_on_its_terminal",
    {"name": "main", "image": images.BUSYBOX, "command": ["busybox", "cat"], "tty": True},
    {"name": "shell", "image": images.BUSYBOX, "command": ["busybox", "sh"], "stdin": True},
    terminationGracePeriodSeconds=1,
    until=ready,
    shows=("main.state: running", "shell.state: running"),
    on=LOCAL,
)
one_pod(
    "the_command_is_found_on_the_containers_own_path",
    {
        "name": "main",
        "image": images.BUSYBOX,
        "command": ["tool"],
        "env": env(PATH="/v:/usr/bin:/bin"),
        "volumeMounts": [mount()],
    },
    {
        "name": "relative",
        "image": images.BUSYBOX,
        "command": ["./tool"],
        "workingDir": "/v/",
        "volumeMounts": [mount()],
    },
    volumes=[volume(configMap={"name": "config", "defaultMode": 0o555})],
    given=[config_map(tool="#!/bin/sh\necho ran $0\n")],
    shows=("main.log: ran /v/tool", "relative.log: ran ./tool"),
    on=LOCAL,
)
one_pod(
    "a_go_program_is_told_its_limits",
    sh(
        "echo $GOMAXPROCS $GOMEMLIMIT $HEAP $SCRATCH",
        env=env(
            GOMAXPROCS={"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1"}},
            GOMEMLIMIT={"resourceFieldRef": {"resource": "limits.memory"}},
            HEAP={"resourceFieldRef": {"resource": "requests.memory", "divisor": "1M"}},
            SCRATCH={"resourceFieldRef": {"resource": "requests.ephemeral-storage"}},
        ),
        resources={"requests": {"cpu": "1m"}, "limits": {"cpu": "1100m", "memory": "0.1Gi"}},
    ),
    shows="main.log: 2 107374183 108 0",
    on=DOCKER,
)
one_pod(
    "a_sysctl_lets_a_server_without_root_have_port_80",
    sh(f"echo page > /shared/page; {serve(80)}; wget -qO- http://127.0.0.1/page"),
    securityContext={
        "runAsUser": 101,
        "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
    },
    shows="main.log: page",
    on=DOCKER,
)
one_pod(
    "a_hook_job_retries_only_the_container_that_failed",
    sh(f"{count_runs('buckets')}; echo $run"),
    sh(f"{count_runs('users')}; echo $run; test $run = 2", "users"),
    restartPolicy="OnFailure",
    shows=("main.restartCount: 0", "users.restartCount: 1"),
    racy=("*/event.BackOff",),
    on=LOCAL,
    slow=True,
)
one_pod(
    "a_result_that_is_no_text_is_published_all_the_same",
    sh("printf 'caf\\351 \\000 end\\n' > /dev/termination-log"),
    shows="main.message: caf",
    on=LOCAL,
)
one_pod(
    "a_result_may_be_written_inside_a_volume",
    sh(
        "echo done > /v/out/result; ls /v/out",
        terminationMessagePath="/v/out/result",
        volumeMounts=[mount()],
    ),
    volumes=[EMPTY],
    shows="main.message: done",
    on=LOCAL,
)


@scenario("containers: ['main']", "working set: 48 to 96 MiB", "series: 1", on=DOCKER, slow=True)
def a_monitor_sees_the_memory_that_a_container_holds(trial):
    def served(path):
        return trial.cluster.read_text(f"/api/v1/nodes/{layout.NODE}/proxy/{path}") or ""

    def measured():
        for pod in json.loads(served("stats/summary") or "{}").get("pods", ()):
            if pod["podRef"]["namespace"] == trial.namespace:
                used = [entry.get("memory", {}) for entry in pod.get("containers") or ()]
                if used and used[0].get("workingSetBytes", 0) > 48 * MIB:
                    return pod

    trial.run(
        sh(f"head -c {50 * MIB} /dev/zero > /dev/shm/held; {IDLE}"),
        initContainers=[sh("true", "first")],
    )
    trial.wait(idling & ready)
    pod = trial.until(measured, "the container's memory to be counted")
    held = pod["containers"][0]["memory"]["workingSetBytes"]
    trial.note("containers", [entry["name"] for entry in pod["containers"]])
    trial.note("working set", "48 to 96 MiB" if held < 96 * MIB else held)
    series = [
        line
        for line in served("metrics/resource").splitlines()
        if line.startswith("container_memory_working_set_bytes{") and trial.namespace in line
    ]
    trial.note("series", len(series))
