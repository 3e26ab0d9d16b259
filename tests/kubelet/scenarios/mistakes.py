"""Common mistakes, which a kubelet sees in the pod alone. The mock must not let them pass."""

from tests.kubelet.manifests import idle, mount, probe, sh, volume
from tests.kubelet.points import event, idling, terminated, waiting
from tests.kubelet.scenario import DOCKER, LOCAL, MOCK, one_pod

TOO_LITTLE = {"limits": {"memory": "128m"}}

for name, image in {"an_empty_tag": "nginx:", "an_unset_tag": "repo/App:<no value>"}.items():
    one_pod(
        f"{name}_holds_the_container",
        sh("true", image=image),
        until=waiting("InvalidImageName"),
        shows="event.InspectFailed: Warning",
        on=DOCKER,
    )
one_pod(
    "non_root_with_the_user_0_holds_the_container",
    sh("true"),
    securityContext={"runAsNonRoot": True, "runAsUser": 0},
    until=waiting("CreateContainerConfigError"),
    shows="event.Failed: Warning",
    on=LOCAL,
)
one_pod(
    "a_readiness_probe_of_an_unknown_port_never_passes",
    idle(readinessProbe=probe({"httpGet": {"port": "nope"}})),
    until=idling & event("Unhealthy"),
    shows="Ready: False",
    on=DOCKER,
)
one_pod(
    "millibytes_of_memory_hold_the_pod",
    sh("true", resources=TOO_LITTLE),
    until=event("FailedCreatePodSandBox") | terminated(),
    shows="main.state: waiting ContainerCreating",
    on=LOCAL,
)
one_pod(
    "millibytes_of_memory_fail_one_container",
    sh("true", resources=TOO_LITTLE),
    idle("other"),
    until=terminated(),
    shows="terminated StartError 128",
    on=DOCKER,
    focus=("*/phase", "*.state", "*/condition.*"),
)
for name, source in {
    "a_git_repo": {"gitRepo": {"repository": "https://git.invalid/a.git"}},
    "an_inline_volume_with_no_driver": {"csi": {"driver": "absent.example.com"}},
}.items():
    one_pod(
        f"{name}_holds_the_pod",
        sh("true", volumeMounts=[mount()]),
        volumes=[volume(**source)],
        until=event("FailedMount"),
        shows="main.state: waiting ContainerCreating",
        on=MOCK,
    )
