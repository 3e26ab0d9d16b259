from pathlib import Path

import pytest

from tests.support.space import container
from vknode import Guards
from vknode.providers.cluster.config import ClusterConfig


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


class Capable(Guards):
    supported_features = ("sysctls", "seLinuxOptions", "seccompProfile", "appArmorProfile")


@pytest.mark.parametrize(
    "security",
    [
        {"sysctls": [{"name": "net/ipv4/tcp_rmem", "value": "1"}]},
        {"seLinuxOptions": {"level": "s0:c1,c2", "type": "container_t"}},
        {"seccompProfile": {"type": "Localhost"}},
    ],
)
def test_only_a_provider_that_supports_a_feature_gets_its_pods(security):
    manifest = pod(securityContext=security)
    assert "is not supported" in Guards(allowPrivileged=True).refusal(manifest)
    assert Capable().refusal(manifest) is None


@pytest.mark.parametrize(
    "security",
    [
        {"seLinuxOptions": {"type": "spc_t"}},
        {"seLinuxOptions": {"user": "system_u"}},
        {"seccompProfile": {"type": "Unconfined"}},
        {"appArmorProfile": {"type": "Unconfined"}},
    ],
)
def test_less_confinement_than_the_default_counts_as_privileged(security):
    manifest = with_init(securityContext=security)
    assert "`allowPrivileged`" in Capable().refusal(manifest)
    assert Capable(allowPrivileged=True).refusal(manifest) is None


@pytest.mark.parametrize(
    ("name", "spec", "words"),
    [
        ("kernel.msgmax", {}, "not allowlisted"),
        ("net/ipv4.tcp_rmem", {}, "not allowlisted"),
        ("net.ipv4.tcp_rmem", {"hostNetwork": True}, "with host Net"),
        ("kernel/shm_rmid_forced", {"hostIPC": True}, "with host IPC"),
    ],
)
def test_a_sysctl_that_would_reach_beyond_the_pod_is_forbidden(name, spec, words):
    manifest = pod(securityContext={"sysctls": [{"name": name, "value": "1"}]}, **spec)
    assert words in Capable(allowHostNamespaces=True).refusal(manifest)


@pytest.mark.parametrize("given", [["/srv/my pods"], " /other, /srv//my pods/ "])
@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/srv/my pods", True),
        ("//srv/my pods/./a/", True),
        ("/srv/my pods-2", False),
        ("/srv/my pods/link/../a", False),
        ("/srv", False),
    ],
)
def test_allowed_host_paths_admit_only_what_is_below_them(given, path, allowed):
    manifest = pod(volumes=[{"name": "v", "hostPath": {"path": path}}])
    assert (Guards(allowedHostPaths=given).refusal(manifest) is None) == allowed


def test_a_remote_cluster_gets_no_host_path_in_which_a_pod_could_have_put_a_link():
    config = ClusterConfig.model_construct(allowed_host_paths=[Path("/srv")])
    assert config.refusal(pod(volumes=[{"name": "v", "hostPath": {"path": "/srv/"}}])) is None
    assert "subPath" in config.refusal(pod(volumes=[{"name": "v", "hostPath": {"path": "/srv/a"}}]))


def test_an_allowed_host_path_must_be_absolute():
    with pytest.raises(ValueError, match="data must be an absolute path"):
        Guards(allowedHostPaths=["data"])
