import pytest

from tests.support.space import container
from vknode import Guards


def pod(namespace="default", **spec):
    return {"metadata": {"namespace": namespace}, "spec": {"containers": [container()], **spec}}


def with_init(**fields):
    return pod(initContainers=[container("init", **fields)])


@pytest.mark.parametrize(
    ("manifest", "key", "value"),
    [
        (pod("other"), "namespaces", "Default, Other"),
        (pod(volumes=[{"name": "v", "hostPath": {"path": "/"}}]), "allowHostPath", True),
        (with_init(securityContext={"privileged": True}), "allowPrivileged", True),
        (
            with_init(securityContext={"capabilities": {"add": ["NET_ADMIN"]}}),
            "allowedCapabilities",
            "cap_net_admin",
        ),
        (pod(hostNetwork=True), "allowHostNamespaces", True),
        (pod(hostIPC=True), "allowHostNamespaces", True),
        (with_init(ports=[{"hostPort": 80}]), "allowHostNamespaces", True),
    ],
)
def test_the_defaults_refuse_and_name_the_key_that_lets_in(manifest, key, value):
    assert f"`{key}`" in Guards().refusal(manifest)
    assert Guards(**{key: value}).refusal(manifest) is None


@pytest.mark.parametrize(
    ("manifest", "feature"),
    [
        (pod(runtimeClassName="gvisor"), "runtimeClassName"),
        (pod(hostUsers=False), "hostUsers"),
        (pod(securityContext={"sysctls": [{"name": "a", "value": "1"}]}), "sysctls"),
        (with_init(securityContext={"seccompProfile": {"type": "Localhost"}}), "seccompProfile"),
        (with_init(volumeMounts=[{"mountPropagation": "Bidirectional"}]), "Bidirectional"),
    ],
)
def test_what_only_a_full_kubelet_gives_is_refused_by_name(manifest, feature):
    assert feature in Guards().refusal(manifest)
