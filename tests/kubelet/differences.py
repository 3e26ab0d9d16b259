"""Where vknode differs from a kubelet on purpose. docs/kubelet-parity.md shows the same list."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from tests.kubelet.observation import applicable, without
from tests.kubelet.scenario import ALL, DOCKER, LOCAL


@dataclass(frozen=True)
class Difference:
    on: tuple[str, ...]
    what: str
    why: str
    instead: dict[str, dict[str, str | None]]
    """By scenario, the facts that vknode shows instead. None removes those that match a pattern."""


def _ran(log):
    return {
        "pod/phase": "Succeeded",
        "pod/reason": None,
        "pod/main.state": "terminated Completed 0",
        "pod/main.log": log,
    }


_REFUSED = {"pod/phase": "Pending", "pod/main.state": "waiting Refused", "pod/main.log": None}
_WARNED = {"pod/event.FieldsIgnored": "Warning"}

DIFFERENCES = [
    Difference(
        (*LOCAL, "mock"),
        "A pod that asks for a device or extended resource that the node lacks waits as `Refused`.",
        "A kubelet runs it without the device, and the workload fails later or runs far slower.",
        {"admission-a_device_that_the_node_lacks": _REFUSED},
    ),
    Difference(
        ALL,
        "A pod with a `runtimeClassName` waits as `Refused`.",
        "There are no runtime handlers, and to run it without one could drop a sandbox it needs.",
        {"admission-an_unknown_runtime_handler_holds_the_pod": _REFUSED},
    ),
    Difference(
        ("process", "slurm"),
        "An in-place resize shows `PodResizePending` with the reason `Infeasible`.",
        "These providers cannot resize.",
        {
            "resources-a_container_is_resized_in_place": {
                "note/cpu": "10m",
                "pod/condition.PodResizePending": "True Infeasible",
                "pod/event.ResizeCompleted": None,
            }
        },
    ),
    Difference(
        DOCKER,
        "A container that names no seccomp profile gets the engine's, where a kubelet gives none.",
        "A pod should not be less confined than `docker run`. `seccompDefault: false` changes it.",
        {"security-seccomp_is_off_by_default": {"pod/main.log": "Seccomp: 2"}},
    ),
    Difference(
        DOCKER,
        "`supplementalGroupsPolicy: Strict` is carried out.",
        "The reference rejects it only because its containerd is older than 2.0.",
        {"security-strict_never_adds_the_images_groups": _ran("1000 1000 groups 10 1000")},
    ),
    Difference(
        LOCAL,
        "`recursiveReadOnly` is carried out, for `Enabled` and for `IfPossible`.",
        "The reference cannot do it only because its containerd is older than 2.0.",
        {
            "storage-recursive_read_only_is_never_given_in_part": _ran("read-only\nread-only"),
            "storage-recursive_read_only_may_be_optional": {"pod/main.log": "read-only\nread-only"},
        },
    ),
    Difference(
        ALL,
        "A container's status has no `volumeMounts`.",
        "A provider does not report how it has mounted a volume, and vknode does not guess.",
        {
            "storage-the_status_says_whether_a_mount_is_recursively_read_only": {
                "note/recursiveReadOnly": "None"
            }
        },
    ),
    Difference(
        ("process",),
        "Host ports, and limits of CPU or of devices, cause the Warning `FieldsIgnored`.",
        "A process of the host has no share of the CPU and no network of its own.",
        {
            "admission-an_extended_resource_is_counted": _WARNED,
            "environment-the_downward_api_rounds_resources_up": _WARNED,
            "resources-equal_requests_and_limits_are_guaranteed": _WARNED,
        },
    ),
]

NOT_ON_SLURM = {
    "Admission is Slurm's: a pod that does not fit waits in its queue, or is refused by sbatch.": (
        "admission-*_is_refused admission-*_request_counts admission-a_device_* admission-a_host_*"
        " admission-the_node_* admission-running_* admission-an_extended_* admission-a_restarted_*"
        " environment-an_unset_limit_* security-an_unsafe_sysctl_*"
    ),
    "A job is submitted only once the variables and volumes of all its containers resolve.": (
        "environment-a_key_of_binary_* environment-a_missing_secret_* volumes-an_empty_variable_*"
    ),
    "Containers run as the Slurm user, and fields for another user cause `FieldsIgnored`.": (
        "security-a_containers_user_* security-supplemental_* security-non_root_holds_a_root_*"
        " security-privilege_* security-host_* probes-*_and_user lifecycle-any_user_*"
        " volumes-fs_group_* volumes-a_token_belongs_* volumes-a_token_is_open_*"
        " storage-*_to_the_fs_group"
    ),
    "A mount cannot be `recursiveReadOnly`.": "storage-recursive_*",
    "There are no ephemeral containers.": "kubectl-debug_* kubectl-an_ephemeral_*",
    "Apptainer sets no variable whose name is not an identifier, which causes `FieldsIgnored`.": (
        "environment-unusual_names_*"
    ),
    "Apptainer cannot mount `/dev/termination-log`. Another `terminationMessagePath` works.": (
        "lifecycle-termination_message_is_read lifecycle-termination_message_keeps_its_end"
    ),
    "A command that is missing ends in `StartError`, but after the Event `Started`.": (
        "lifecycle-a_missing_command_*"
    ),
}
"""Why a scenario that runs on `process` does not on `slurm`, with patterns of their ids."""


ON_THE_MOCK = (
    "admission-*_is_refused admission-*_request_counts admission-a_matching_* admission-a_host_*"
    " admission-a_device_* admission-the_node_* admission-an_extended_* admission-a_restarted_*"
    " deletion-a_clean_exit_* deletion-a_pod_that_never_* deletion-a_finished_pod_*"
    " deletion-an_evicted_* deletion-a_name_can_* dns-a_full_name_too_long_*"
    " environment-a_key_of_binary_* environment-a_missing_secret_* images-an_invalid_name_*"
    " images-a_missing_pull_secret_* lifecycle-exit_zero_* lifecycle-a_running_pod_*"
    " lifecycle-a_pod_with_an_ended_* lifecycle-the_scheduler_* lifecycle-init_containers_run_*"
    " lifecycle-a_pod_is_pending_* lifecycle-a_sidecar_runs_* lifecycle-a_readiness_gate_*"
    " mistakes-* newer-*_bundle_* probes-no_probe_runs_* probes-a_probe_of_an_unknown_*"
    " resources-equal_*"
    " resources-*resize* restarts-a_new_image_* security-an_unsafe_sysctl_*"
    " storage-a_missing_claim_* volumes-a_missing_* volumes-an_empty_variable_*"
    " workflows-the_host_port_of_*"
)
"""These are the patterns of the scenarios whose outcome does not depend on what a program does."""


def applies(provider, scenario):
    if provider == "mock":
        return any(fnmatchcase(scenario.id, pattern) for pattern in ON_THE_MOCK.split())
    patterns = " ".join(NOT_ON_SLURM.values()).split() if provider == "slurm" else ()
    return provider in scenario.on and not any(fnmatchcase(scenario.id, p) for p in patterns)


def expected_of(provider, scenario, kubelet):
    """What a provider must show, given the kubelet's observation."""
    facts = applicable(kubelet, provider)
    for difference in DIFFERENCES:
        if provider in difference.on and (instead := difference.instead.get(scenario.id)):
            facts = without(facts, [key for key, value in instead.items() if value is None])
            facts |= applicable({key: value for key, value in instead.items() if value}, provider)
    return facts
