"""What a provider is given."""

import base64
import json
import time
from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest

from tests.support.api import audit
from tests.support.space import container, waiting
from tests.support.waiting import until
from vknode import File, Mount, PullCredential
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.pods.resolve import trust_bundles
from vknode.pods.resolve.env import expand
from vknode.pods.resolve.sources import VolumeNotReady
from vknode.pods.resolve.tokens import TokenSpec, fresh_token
from vknode.system import clock


def b64(data):
    return base64.b64encode(data).decode()


def field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def resource(name, which, **more):
    return {"name": name, "valueFrom": {"resourceFieldRef": {"resource": which, **more}}}


def secret_key(name, secret, key, **more):
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key, **more}}}


def reads(control_plane, space, kind):
    requests = audit(control_plane, f"system:node:{space.name}")
    return [
        request
        for request in requests
        if kind in request["requestURI"] and request["responseStatus"]["code"] < 300
    ]


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("$(A)-$(A)", "1-1"),
        ("$$(A) $$$(A) $$", "$(A) $1 $"),
        ("$(NONE) $A $() $(A", "$(NONE) $A $() $(A"),
        ("$(B)", "$(A)"),
    ],
)
def test_expansion(text, result):
    assert expand(text, {"A": "1", "B": "$(A)"}) == result


def test_environment_command_and_addresses(api, space, start_agent, cloud):
    data = {"SHARED": "map", "RAW": "$(SHARED)"}
    space.create("configmaps", "map", data=data, binaryData={"BLOB": b64(b"b")})
    space.create("secrets", "secret", data={"SHARED": b64(b"secret"), "BYTES": b64(b"\xff")})
    ports = [{"name": "web-ui", "port": 80}, {"name": "dns", "port": 53, "protocol": "UDP"}]
    address = space.create("services", "my-svc", spec={"ports": ports})["spec"]["clusterIP"]
    space.create("services", "headless", spec={"ports": ports, "clusterIP": "None"})
    start_agent(cloud.provider, capacity="memory=3Gi")
    blob = {"name": "map", "key": "BLOB", "optional": True}
    main = container(
        envFrom=[
            {"configMapRef": {"name": "map"}},
            {"secretRef": {"name": "secret"}},
            {"configMapRef": {"name": "map"}, "prefix": "P_"},
            {"secretRef": {"name": "absent", "optional": True}},
        ],
        env=[
            {"name": "LITERAL", "value": "$(SHARED) $(LATER) $(MY_SVC_SERVICE_PORT)"},
            {"name": "LATER", "value": "later"},
            secret_key("OPTIONAL", "secret", "absent", optional=True),
            {"name": "KEYED", "valueFrom": {"configMapKeyRef": blob}},
            field("LABEL", "metadata.labels['a']"),
            field("NODE", "spec.nodeName"),
            field("HOST", "status.hostIP"),
            field("IP", "status.podIP"),
            {"name": "URL", "value": "http://$(IP)"},
            resource("CPU", "limits.cpu"),
            resource("MILLI", "requests.cpu", divisor="1m"),
            resource("MEMORY", "limits.memory", divisor="1Mi"),
        ],
        command=["run", "$(LATER)"],
        args=["--at=$(IP)"],
        resources={"limits": {"cpu": "1500m"}},
    )
    space.run(metadata={"labels": {"a": "b"}}, containers=[main])
    space.wait_ready()

    pod = cloud.only().pod
    given = pod.with_addresses(["198.51.100.7"]).container("main")
    expected = {
        "SHARED": "secret",
        "RAW": "$(SHARED)",
        "BYTES": "\udcff",
        "P_SHARED": "map",
        "LITERAL": "secret $(LATER) 80",
        "OPTIONAL": None,
        "BLOB": None,
        "KEYED": None,
        "LABEL": "b",
        "NODE": space.name,
        "HOST": "127.0.0.1",
        "URL": "http://198.51.100.7",
        "CPU": "2",
        "MILLI": "1500",
        "MEMORY": "3072",
        "KUBERNETES_SERVICE_HOST": "10.96.0.1",
        "MY_SVC_SERVICE_HOST": address,
        "MY_SVC_SERVICE_PORT_WEB_UI": "80",
        "MY_SVC_PORT": f"tcp://{address}:80",
        "MY_SVC_PORT_53_UDP_PROTO": "udp",
        "HEADLESS_SERVICE_HOST": None,
    }
    assert {name: given.env.get(name) for name in expected} == expected
    assert (*given.command, *given.args) == ("run", "later", "--at=198.51.100.7")
    assert (given.limits, pod.containers[0].env["IP"]) == ({"cpu": 1.5}, "")
    assert "SHARED" not in repr(pod)


def test_volumes_tokens_and_pull_secrets_and_their_updates(api, space, start_agent, cloud):
    space.create("configmaps", "map", data={"a": "é"}, binaryData={"b": b64(b"\0\xff")})
    space.create("secrets", "secret", data={"k": b64(b"v"), "unlisted": b64(b"x")})
    auths = json.dumps({"auths": {"registry.invalid": {"auth": b64(b"me:pass:word")}}})
    space.create("secrets", "pull", stringData={".dockerconfigjson": auths})
    start_agent(cloud.provider, full_resync_period="300ms")
    labels = {"path": "labels", "fieldRef": {"fieldPath": "metadata.labels"}}
    token = {"path": "token", "audience": "vault", "expirationSeconds": 600}
    item = {"key": "k", "path": "deep/k", "mode": 0o400}
    volumes = {
        "map": {"configMap": {"name": "map", "defaultMode": 0o600}},
        "secret": {"secret": {"secretName": "secret", "items": [item]}},
        "absent": {"configMap": {"name": "absent", "optional": True}},
        "mix": {
            "projected": {
                "sources": [{"downwardAPI": {"items": [labels]}}, {"serviceAccountToken": token}]
            }
        },
    }
    mount = {"name": "map", "mountPath": "/m", "subPathExpr": "$(N)", "readOnly": True}
    uid = space.run(
        metadata={"labels": {"z": "1", "a": "2"}},
        containers=[container(env=[{"name": "N", "value": "a"}], volumeMounts=[mount])],
        volumes=[{"name": name, **source} for name, source in volumes.items()],
        imagePullSecrets=[{"name": "pull"}, {"name": "absent"}],
    )["metadata"]["uid"]
    space.wait_ready()

    def files(volume):
        return cloud.only().pod.volumes[volume].files

    assert files("map") == {
        "a": File(data="é".encode(), mode=0o600),
        "b": File(data=b"\0\xff", mode=0o600),
    }
    assert (files("secret"), files("absent")) == ({"deep/k": File(data=b"v", mode=0o400)}, {})
    assert files("mix")["labels"].data == b'a="2"\nz="1"'
    pod = cloud.only().pod
    assert pod.containers[0].mounts[0] == Mount(
        volume="map", path="/m", sub_path="a", read_only=True
    )
    assert pod.pull_credentials == (
        PullCredential(registry="registry.invalid", username="me", password="pass:word"),
    )
    review = {"spec": {"token": files("mix")["token"].data.decode(), "audiences": ["vault"]}}
    user = api.create("/apis/authentication.k8s.io/v1/tokenreviews", review)["status"]["user"]
    assert user["extra"]["authentication.kubernetes.io/pod-uid"] == [uid]

    time.sleep(0.7)
    assert cloud.calls["update"] == 0
    api.delete(space.path("secrets", "secret"))
    api.patch(space.path("configmaps", "map"), {"data": {"a": "new"}})
    until(lambda: files("map")["a"].data == b"new", "the edit", timeout=5)
    api.patch(space.path("pods", "p"), {"metadata": {"labels": {"z": None}}})
    until(lambda: files("mix")["labels"].data == b'a="2"', "the label")
    assert files("secret")["deep/k"].data == b"v"


def test_a_pod_says_which_secret_it_waits_for_and_then_starts(space, start_agent):
    start_agent()
    space.run(containers=[container(env=[secret_key("K", "late", "k")])])
    cause = 'secret "late" not found'
    space.wait(lambda pod: waiting(pod).get("message", "").startswith(cause), "the cause")
    space.create("secrets", "late", stringData={"k": "v"})
    space.wait_ready()


def test_objects_are_read_by_name_and_shared_and_unrelated_secrets_never(
    control_plane, space, start_agent, cloud
):
    for name in ("used", *(f"unrelated-{number}" for number in range(50))):
        space.create("secrets", name, stringData={"k": "v"})
    for number in range(20):
        space.run(f"p{number}", containers=[container(env=[secret_key("K", "used", "k")])])
    start_agent(cloud.provider)
    until(lambda: len(cloud.instances) == 20, "the pods")
    uris = [request["requestURI"] for request in reads(control_plane, space, "secrets")]
    assert set(uris) == {space.path("secrets", "used")}
    assert len(uris) <= 3


def test_a_provider_that_needs_no_files_causes_no_token_or_read(
    control_plane, space, start_agent, cloud
):
    cloud.provider.needs_files = False
    start_agent(cloud.provider)
    space.run(volumes=[{"name": "v", "secret": {"secretName": "absent"}}])
    space.wait_ready()
    assert cloud.only().pod.volumes["v"].source["secretName"] == "absent"
    assert reads(control_plane, space, "/token") == reads(control_plane, space, "configmaps") == []


@pytest.mark.parametrize(
    "answer",
    [ApiError(403, "no relationship found"), NotFound(404, 'pod "p" not found')],
    ids=["Node authorizer", "NodeRestriction"],
)
def test_no_warning_while_the_api_server_has_yet_to_cache_a_new_pod(
    space, start_agent, cloud, logs, monkeypatch, answer
):
    answers, create = [answer] * 3, Client.create

    async def lagging(client, path, body):
        if path.endswith("/token") and answers:
            raise answers.pop()
        return await create(client, path, body)

    monkeypatch.setattr(Client, "create", lagging)
    monkeypatch.setattr("vknode.pods.resolve.resolver._CACHE_LAG", 60)
    start_agent(cloud.provider)
    space.run()
    space.wait_ready()
    assert (answers, logs.named("pod.event")) == ([], [])


def test_a_pod_says_which_service_account_it_waits_for_and_then_starts(space, start_agent, cloud):
    space.create("serviceaccounts", "late")
    space.run(serviceAccountName="late")
    space.api.delete(space.path("serviceaccounts", "late"))
    start_agent(cloud.provider)
    (event,) = until(lambda: space.events("FailedMount"), "the Warning")
    assert event["message"].startswith('no token for serviceAccount "late"')
    space.create("serviceaccounts", "late")
    space.wait_ready()


async def test_a_token_is_refreshed_at_80_percent_and_a_failure_keeps_the_old_one(virtual_clock):
    asked = []

    class Issuer:
        async def create(self, path, body):
            asked.append(anyio.current_time())
            if len(asked) == 2:
                raise ApiError(500, "not now")
            expiry = (clock.now() + timedelta(seconds=600)).isoformat()
            return {"status": {"token": f"token-{len(asked)}", "expirationTimestamp": expiry}}

    pod, token, texts = (
        {"metadata": {"namespace": "n", "name": "p", "uid": "u"}, "spec": {}},
        None,
        [],
    )
    for _ in range(60):
        token = await fresh_token(Issuer(), pod, TokenSpec("", 600), token)
        texts.append(token.text)
        await anyio.sleep(10)
    assert asked == [0, 480, 490]
    assert texts == ["token-1"] * 49 + ["token-3"] * 11


def test_a_refreshed_token_reaches_the_provider_without_a_resync(
    space, start_agent, cloud, monkeypatch
):
    monkeypatch.setattr("vknode.pods.resolve.tokens._DAY", 1)
    monkeypatch.setattr("vknode.pods.resolve.tokens._RETRY", 1)
    start_agent(cloud.provider, full_resync_period="1h")
    space.run()
    space.wait_ready()

    def token():
        (volume,) = cloud.only().pod.volumes.values()
        return volume.files["token"].data

    first = token()
    until(lambda: token() != first, "a new token")


async def test_a_pod_keeps_a_trust_bundle_that_has_been_deleted():
    pem = "-----BEGIN CERTIFICATE-----\nx\n-----END CERTIFICATE-----\n"
    stored = {"metadata": {"name": "b"}, "spec": {"trustBundle": pem}}

    async def find(collection, name=None):
        return stored if name else {"items": []}

    client = SimpleNamespace(find=find, find_by_name=find)
    files = {}
    await trust_bundles.read_into(files, client, {"name": "b"})
    stored = None
    await trust_bundles.read_into(files, client, {"name": "b"})
    assert list(files.values()) == [pem.encode()]
    with pytest.raises(VolumeNotReady):
        await trust_bundles.read_into({}, client, {"name": "b"})
