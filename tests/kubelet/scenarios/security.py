"""Users, groups, capabilities, seccomp, SELinux, sysctls and the host's namespaces."""

import json
from pathlib import Path

from tests.kubelet.lab import images, layout
from tests.kubelet.manifests import await_file, sh
from tests.kubelet.points import failed, succeeded, waiting
from tests.kubelet.scenario import DOCKER, OUTCOME, one_pod, scenario

IDS = "echo `id -u` `id -g` groups `id -G | tr ' ' '\\n' | sort -nu`"
HELD = waiting("CreateContainerConfigError")


def status(*fields):
    return f"awk '/^({'|'.join(fields)}):/ {{ print $1, $2 }}' /proc/self/status"


def secured(script, name="main", image=images.BUSYBOX, **context):
    return sh(script, name, image=image, securityContext=context)


def sysctls(**values):
    return {"sysctls": [{"name": name, "value": value} for name, value in values.items()]}


one_pod(
    "a_containers_user_beats_the_pods",
    sh(IDS),
    secured(IDS, "other", runAsUser=2001, runAsGroup=2002),
    securityContext={"runAsUser": 3001, "runAsGroup": 3002},
    shows=("main.log: 3001 3002 groups 3002", "other.log: 2001 2002 groups 2002"),
)
one_pod(
    "a_user_without_an_entry_has_group_zero",
    secured(IDS, runAsUser=4321),
    shows="main.log: 4321 0",
    on=DOCKER,
)
one_pod(
    "a_group_alone_keeps_the_images_user",
    secured(IDS, image=images.NUMERIC_USER, runAsGroup=77),
    shows="main.log: 1234 77",
    on=DOCKER,
)
one_pod(
    "supplemental_groups_and_fs_group_are_added",
    sh(IDS),
    securityContext={
        "runAsUser": 3001,
        "runAsGroup": 3002,
        "supplementalGroups": [10, 20],
        "fsGroup": 30,
    },
    shows="groups 10 20 30 3002",
)
one_pod(
    "merge_adds_the_images_groups",
    sh(IDS),
    securityContext={
        "runAsUser": 1000,
        "runAsGroup": 1000,
        "supplementalGroups": [10],
        "supplementalGroupsPolicy": "Merge",
    },
    shows="groups 10 1000 5000",
    on=DOCKER,
)
one_pod(
    "strict_never_adds_the_images_groups",
    sh(IDS),
    securityContext={
        "runAsUser": 1000,
        "supplementalGroups": [10],
        "supplementalGroupsPolicy": "Strict",
    },
    until=succeeded | failed,
    shows="SupplementalGroupsPolicyNotSupported",
    focus=OUTCOME,
    on=DOCKER,
)
one_pod(
    "the_images_user_is_the_default",
    sh(IDS, image=images.NAMED_USER),
    shows="main.log: 1000 1000 groups 1000 5000",
    on=DOCKER,
)
one_pod(
    "non_root_accepts_a_numeric_image_user",
    secured("id -u", image=images.NUMERIC_USER, runAsNonRoot=True),
    shows="main.log: 1234",
    on=DOCKER,
)
one_pod(
    "non_root_holds_a_root_container",
    secured("id -u", runAsNonRoot=True),
    until=HELD | waiting("Refused"),
    shows="event.Failed: Warning",
)
one_pod(
    "non_root_holds_a_named_image_user",
    secured("id -u", image=images.NAMED_USER, runAsNonRoot=True),
    until=HELD,
    shows="event.Failed: Warning",
    on=DOCKER,
)

one_pod(
    "capabilities_are_added_and_dropped",
    sh(status("CapEff", "CapBnd")),
    secured(status("CapEff"), "more", capabilities={"add": ["NET_ADMIN"], "drop": ["CHOWN"]}),
    secured(status("CapEff"), "one", capabilities={"add": ["KILL"], "drop": ["ALL"]}),
    shows=("main.log: CapEff: 00000000a80425fb", "one.log: CapEff: 0000000000000020"),
    on=DOCKER,
)
one_pod(
    "privilege_escalation_can_be_forbidden",
    secured(status("NoNewPrivs"), allowPrivilegeEscalation=False),
    shows="NoNewPrivs: 1",
)
one_pod(
    "privilege_escalation_is_allowed_by_default",
    sh(status("NoNewPrivs")),
    shows="NoNewPrivs: 0",
    on=DOCKER,
)
one_pod(
    "the_root_file_system_can_be_read_only",
    secured(
        "touch /tmp/new 2> /dev/null || echo read-only; touch /shared/new /dev/shm/new",
        readOnlyRootFilesystem=True,
    ),
    shows="main.log: read-only",
)
one_pod(
    "kernel_settings_are_read_only_and_masked",
    sh("awk '$2 ~ /^.(proc.sys|sys|proc.keys)$/ { print $2, substr($4, 1, 2) }' /proc/mounts|sort"),
    shows="main.log: /proc/sys ro",
    on=DOCKER,
)

one_pod("seccomp_is_off_by_default", sh(status("Seccomp")), shows="Seccomp: 0", on=DOCKER)
one_pod(
    "a_containers_seccomp_type_beats_the_pods",
    sh(status("Seccomp")),
    secured(status("Seccomp"), "other", seccompProfile={"type": "Unconfined"}),
    securityContext={"seccompProfile": {"type": "RuntimeDefault"}},
    shows=("main.log: Seccomp: 2", "other.log: Seccomp: 0"),
    on=DOCKER,
)


@scenario("main.log: denied", on=DOCKER)
def a_localhost_seccomp_profile_is_applied(trial):
    rule = {"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}
    path = layout.SECCOMP_PROFILES / "lab/no-mkdir.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}))
    profile = {"type": "Localhost", "localhostProfile": "lab/no-mkdir.json"}
    trial.run(secured("mkdir /tmp/new 2> /dev/null || echo denied", seccompProfile=profile))
    trial.observe(succeeded)


one_pod(
    "a_missing_seccomp_profile_holds_the_container",
    secured("true", seccompProfile={"type": "Localhost", "localhostProfile": "absent.json"}),
    until=waiting(None) & ~waiting("ContainerCreating"),
    shows="waiting CreateContainerError",
    on=DOCKER,
)
one_pod(
    "selinux_options_do_no_harm_without_selinux",
    secured("echo ran", seLinuxOptions={"type": "container_t"}),
    securityContext={"seLinuxOptions": {"level": "s0:c1,c2"}},
    shows="main.log: ran",
    on=DOCKER,
)
one_pod(
    "an_unconfined_apparmor_profile_is_accepted",
    secured("echo ran", appArmorProfile={"type": "Unconfined"}),
    shows="main.log: ran",
)
one_pod(
    "safe_sysctls_are_set",
    sh("cd /proc/sys; cat kernel/shm_rmid_forced net/ipv4/ip_unprivileged_port_start"),
    securityContext=sysctls(
        **{"kernel.shm_rmid_forced": "1", "net/ipv4/ip_unprivileged_port_start": "81"}
    ),
    shows="main.log: 1\npod/main.log: 81",
    on=DOCKER,
)
one_pod(
    "an_unsafe_sysctl_is_forbidden",
    sh("true"),
    securityContext=sysctls(**{"kernel.msgmax": "1000"}),
    until=failed,
    shows="reason: SysctlForbidden",
)

one_pod(
    "each_container_has_its_own_pids",
    sh("echo $$$$"),
    shows="main.log: 1\n",
    on=DOCKER,
)
one_pod(
    "containers_can_share_their_pids",
    sh(f"{await_file('up')}; cat /proc/1/comm; pidof tail | wc -w; killall tail"),
    sh("tail -f /dev/null & sleep 1; touch /shared/up; wait", "other"),
    shareProcessNamespace=True,
    shows=("main.log: pause", "main.log: 1"),
    on=DOCKER,
)
one_pod(
    "containers_share_memory",
    sh("cat /dev/shm/note; df -k /dev/shm | awk 'END { print $2 }'"),
    initContainers=[sh("echo passed > /dev/shm/note", "first")],
    shows=("main.log: passed", "main.log: 65536"),
    on=DOCKER,
)
one_pod(
    "host_pid_shows_the_nodes_programs",
    sh("cat /proc/1/comm"),
    hostPID=True,
    shows="main.log: catatonit",
)


@scenario("same: True")
def host_ipc_joins_the_nodes_namespace(trial):
    trial.run(sh("readlink /proc/self/ns/ipc > /shared/ipc"), hostIPC=True)
    trial.observe(succeeded)
    inside = (trial.shared / "ipc").read_text().strip()
    trial.note("same", inside == str(Path("/proc/self/ns/ipc").readlink()))
