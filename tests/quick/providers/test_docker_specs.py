import pytest

from vknode.podspec.images import matches
from vknode.providers.docker.admission import unsupported_features
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.images import image_id, image_path
from vknode.providers.docker.specs import sandbox_spec
from vknode.providers.docker.sub_paths import has_rivals

DIGEST = f"sha256:{'a' * 64}"


def unsupported(spec, **config):
    return "; ".join(unsupported_features({"spec": spec}, DockerConfig(**config)))


@pytest.mark.parametrize(
    ("registry", "image", "expected"),
    [
        ("https://index.docker.io/v1/", "busybox", True),
        ("docker.io/team", "team/app:1", True),
        ("*.example.com", "eu.example.com/app", True),
        ("*.example.com", "a.b.example.com/app", False),
        ("example.com", "example.com.invalid/app", False),
        ("example.com", "example.com:5000/app", False),
        ("example.com/team", "example.com/other/app", False),
        ("example.com", "busybox", False),
    ],
)
def test_credentials_go_only_to_their_registry(registry, image, expected):
    assert matches(registry, image) == expected


@pytest.mark.parametrize("image", ["../containers/x", "a/../b", "a?b", "a b", "", "Upper", "a/B:1"])
def test_an_image_name_cannot_steer_a_request(image):
    with pytest.raises(ValueError, match="not the name"):
        image_path(image)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_paused"),
    [
        ({"subPath": "a"}, {}, True),
        ({"subPath": "a"}, {"subPath": "./"}, True),
        ({"subPath": "a"}, {"subPathExpr": "$(X)"}, True),
        ({"subPath": "a/b"}, {"subPath": "c"}, True),
        ({"subPath": "a"}, {"subPath": "b"}, False),
        ({"subPath": "a/"}, {"subPath": "a"}, False),
        ({"subPath": "a"}, {"readOnly": True}, False),
        ({}, {}, False),
    ],
)
def test_only_a_container_that_could_swap_a_sub_path_is_ever_paused(ours, theirs, is_paused):
    containers = [{"volumeMounts": [{"name": "v", **mount}]} for mount in (ours, theirs)]
    spec = {"containers": containers, "volumes": [{"name": "v", "emptyDir": {}}]}
    assert has_rivals({"spec": spec}) == is_paused
    assert not unsupported(spec)


@pytest.mark.parametrize(("network", "published"), [("bridge", True), ("host", False)])
def test_host_ports_belong_to_the_sandbox(network, published):
    ports = [
        {"containerPort": 53, "protocol": "UDP", "hostPort": 5353, "hostIP": "127.0.0.1"},
        {"containerPort": 80, "protocol": "TCP"},
    ]
    pod = {"metadata": {"name": "p"}, "spec": {"containers": [{"ports": ports}]}}
    host = sandbox_spec(pod, "pause", network, "cluster.local")["HostConfig"]
    bindings = {"53/udp": [{"HostIp": "127.0.0.1", "HostPort": "5353"}]}
    assert host["PortBindings"] == (bindings if published else {})


@pytest.mark.parametrize(
    ("name", "digests", "expected"),
    [
        ("busybox:1", [f"busybox@{DIGEST}"], f"docker.io/library/busybox@{DIGEST}"),
        ("b.io:5000/x", [f"a.io/x@{DIGEST}", f"b.io:5000/x@{DIGEST}"], f"b.io:5000/x@{DIGEST}"),
        ("retagged", [f"team/app@{DIGEST}"], f"docker.io/team/app@{DIGEST}"),
        ("built-here", [], "sha256:b"),
    ],
)
def test_an_image_id_is_the_full_repository_and_its_digest(name, digests, expected):
    assert image_id(name, {"Id": "b", "RepoDigests": digests}) == expected


@pytest.mark.parametrize(
    ("security", "words"),
    [
        ({"seccompProfile": {"type": "Localhost"}}, "`seccompProfileRoot`"),
        ({"appArmorProfile": {"type": "Localhost"}}, "Localhost appArmorProfile"),
        ({"appArmorProfile": {"type": "RuntimeDefault"}}, "an engine with AppArmor"),
        ({"procMount": "Unmasked"}, "procMount"),
        ({"sysctls": [{"name": "net/ipv4/tcp_rmem"}]}, "would be the host's"),
    ],
)
def test_what_the_engine_cannot_do_is_named(security, words):
    assert words in unsupported({"containers": [{}], "securityContext": security}, network="host")
