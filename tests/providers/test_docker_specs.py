import pytest

from vknode.providers.docker.admission import unsupported_features
from vknode.providers.docker.images import image_path, matches
from vknode.providers.docker.specs import sandbox_spec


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


@pytest.mark.parametrize("image", ["../containers/x", "a/../b", "a?b", "a b", ""])
def test_an_image_name_cannot_steer_a_request(image):
    with pytest.raises(ValueError, match="not the name"):
        image_path(image)


@pytest.mark.parametrize(
    ("theirs", "refused"),
    [({}, True), ({"subPath": "b"}, True), ({"readOnly": True}, False), ({"subPath": "a"}, False)],
)
def test_a_sub_path_that_another_container_could_swap_is_refused(theirs, refused):
    def container(name, mount):
        return {"name": name, "volumeMounts": [{"name": "v", **mount}]}

    spec = {
        "initContainers": [container("init", {})],
        "containers": [container("ours", {"subPath": "a"}), container("theirs", theirs)],
        "volumes": [{"name": "v", "emptyDir": {}}],
    }
    assert any(unsupported_features({"spec": spec})) == refused


def test_a_sidecar_can_restart_while_a_later_init_container_writes():
    side = {
        "name": "side",
        "restartPolicy": "Always",
        "volumeMounts": [{"name": "v", "subPath": "a"}],
    }
    init = {"name": "init", "volumeMounts": [{"name": "v"}]}
    spec = {"containers": [], "volumes": [{"name": "v", "emptyDir": {}}]}
    assert any(unsupported_features({"spec": spec | {"initContainers": [side, init]}}))
    assert not any(unsupported_features({"spec": spec | {"initContainers": [init, side]}}))


@pytest.mark.parametrize(("network", "published"), [("bridge", True), ("host", False)])
def test_host_ports_and_aliases_belong_to_the_sandbox(network, published):
    ports = [
        {"containerPort": 53, "protocol": "UDP", "hostPort": 5353, "hostIP": "127.0.0.1"},
        {"containerPort": 80, "protocol": "TCP"},
    ]
    aliases = [{"ip": "127.0.0.9", "hostnames": ["a", "b"]}]
    spec = {"containers": [{"ports": ports}], "hostAliases": aliases}
    host = sandbox_spec({"metadata": {"name": "p"}, "spec": spec}, "pause", network)["HostConfig"]
    bindings = {"53/udp": [{"HostIp": "127.0.0.1", "HostPort": "5353"}]}
    assert host["PortBindings"] == (bindings if published else {})
    assert host["ExtraHosts"] == ["a:127.0.0.9", "b:127.0.0.9"]
