"""What later versions of Kubernetes have on by default, and the lab has by its feature gates."""

from tests.kubelet.manifests import env, mount, resource, sh, volume
from tests.kubelet.points import event, waiting
from tests.kubelet.scenario import DOCKER, LOCAL, one_pod
from vknode.system import pki

EMPTY = volume(emptyDir={})
WRITER = sh("printf \"# comment\\n\\nA='one'\\n\" > /v/env", "first", volumeMounts=[mount()])
CERTIFICATES = [pki.issue(name).certificate_pem.decode() for name in ("first", "second")]


def from_file(key, **fields):
    return {"fileKeyRef": {"volumeName": "v", "path": "env", "key": key, **fields}}


def bundle(name, *certificates, **labels):
    spec = {"signerName": "example.com/NAMESPACE", "trustBundle": "".join(certificates)}
    found = resource("ClusterTrustBundle", f"example.com:NAMESPACE:{name}", spec=spec)
    found["metadata"]["labels"] = labels
    return found


def projecting(**selector):
    return volume(projected={"sources": [{"clusterTrustBundle": {"path": "ca", **selector}}]})


one_pod(
    "a_variable_comes_from_an_init_containers_file",
    # A kubelet of 1.34 keeps the quotes, which later ones demand and remove.
    sh(
        """echo $A $B ${C-unset} | tr -d \\'""",
        env=env(A=from_file("A"), B="[$(A)]", C=from_file("C", optional=True)),
    ),
    initContainers=[WRITER],
    volumes=[EMPTY],
    shows="main.log: one [one] unset",
)
one_pod(
    "a_missing_key_of_a_file_holds_the_container",
    sh("true", env=env(A=from_file("ABSENT"))),
    initContainers=[WRITER],
    volumes=[EMPTY],
    until=waiting("CreateContainerConfigError"),
    shows="event.Failed: Warning",
    on=LOCAL,
)
one_pod(
    "the_host_name_can_be_overridden",
    sh("hostname; grep -c other.example /etc/hosts"),
    hostname="own",
    hostnameOverride="other.example",
    shows=("main.log: other.example", "main.log: 1"),
    on=DOCKER,
)
one_pod(
    "a_trust_bundle_has_each_selected_certificate_once",
    sh("grep -c BEGIN /v/ca", volumeMounts=[mount()]),
    volumes=[
        projecting(
            signerName="example.com/NAMESPACE", labelSelector={"matchLabels": {"live": "yes"}}
        )
    ],
    given=[
        bundle("a", CERTIFICATES[0], live="yes"),
        bundle("b", CERTIFICATES[0], live="yes"),
        bundle("c", CERTIFICATES[1]),
    ],
    shows="main.log: 1",
    racy=("*/event.FailedMount",),  # a kubelet's watch may lag
)
one_pod(
    "a_missing_trust_bundle_holds_the_pod",
    sh("true", volumeMounts=[mount()]),
    volumes=[projecting(name="absent")],
    until=event("FailedMount"),
    shows="main.state: waiting ContainerCreating",
)
