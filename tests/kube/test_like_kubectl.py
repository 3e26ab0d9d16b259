"""A kubeconfig that works for kubectl works for vknode: as the same user, by the same route."""

import base64
import json
import os
import random
import subprocess
from contextlib import closing

import anyio
import pytest
import yaml

from tests.kube.variations import FORMATS, ROUTES, TRUSTS, USERS, Draft
from tests.support.relays import Relays
from vknode import pki
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import find_target

pytestmark = pytest.mark.xdist_group("like_kubectl")

_GROUPS = (ROUTES, TRUSTS, USERS, FORMATS)
_PLAIN = tuple(next(iter(group)) for group in _GROUPS)
_ONE_CHANGE = [
    (*_PLAIN[:index], name, *_PLAIN[index + 1 :])
    for index, group in enumerate(_GROUPS)
    for name in list(group)[bool(index) :]
]
_WHOAMI = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


@pytest.fixture(scope="module")
def material(control_plane, api):
    config = json.loads(control_plane.kubeconfig_for("someone").read_text())
    (ca,) = (value for key, value in config["clusters"][0]["cluster"].items() if "data" in key)
    pems = map(base64.b64decode, [ca, *config["users"][0]["user"].values()])
    token = control_plane.kubectl("create", "token", "default").strip()
    kubectl = [control_plane.bin_dir / "kubectl", f"--kubeconfig={control_plane.kubeconfig}"]
    with (
        closing(Relays(api.port)) as relays,
        subprocess.Popen([*kubectl, "proxy", "--port=0"], stdout=subprocess.PIPE) as proxy,
    ):
        yield relays, int(proxy.stdout.readline().split(b":")[-1]), api.port, *pems, token
        proxy.kill()


@pytest.fixture
def draft(material, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    return Draft(tmp_path, *material)


def kubectl_user(control_plane, path):
    """None if kubectl cannot use the file."""
    kubectl = [control_plane.bin_dir / "kubectl", f"--kubeconfig={path}", "create", "-f-"]
    body = b'{"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}'
    done = subprocess.run([*kubectl, "--raw", _WHOAMI], input=body, capture_output=True, timeout=60)
    print(done.stderr.decode())
    return None if done.returncode else json.loads(done.stdout)["status"]["userInfo"]["username"]


def vknode_user(path):
    async def ask():
        async with connect(lambda: find_target(path, None)) as connection:
            return await connection.requests.create(_WHOAMI, {})

    return anyio.run(ask)["status"]["userInfo"]["username"]


def write(draft, route, trust, user, form):
    ROUTES[route](draft)
    TRUSTS[trust](draft)
    draft.user = USERS[user](draft)
    return draft.directory / draft.file("config", FORMATS[form](draft.config()).encode())


@pytest.fixture
def compare(control_plane, draft, monkeypatch):
    def traces():
        """Which proxies were used, and what a plugin was told."""
        used, draft.relays.used = draft.relays.used, set()
        told = draft.directory / "told"
        spec = json.loads(told.read_text())["spec"] if told.exists() else {}
        told.unlink(missing_ok=True)
        return used, {key: value for key, value in spec.get("cluster", {}).items() if value}

    def compare(path):
        """Whether kubectl can use the file. If so, vknode must do as it does."""
        with monkeypatch.context() as patch:
            for name, value in draft.env.items():
                patch.setenv(name, value)
            traces()
            if user := kubectl_user(control_plane, path):
                expected = user, traces()
                assert (vknode_user(path), traces()) == expected, path.read_text()
        return bool(user)

    return compare


@pytest.mark.parametrize("choice", _ONE_CHANGE, ids=lambda names: "".join(set(names) - {*_PLAIN}))
def test_each_variation_works(draft, compare, choice):
    assert compare(write(draft, *choice))


def test_generated_combinations_work(draft, compare):
    choose, usable = random.Random(0).choice, 0
    for _ in range(60):
        draft.cluster, draft.env, ca = {}, {}, draft.ca
        usable += compare(write(draft, *(choose(list(group)) for group in _GROUPS)))
        draft.ca = ca
    assert usable > 50


@pytest.mark.parametrize("scheme", ["", "http://"])
@pytest.mark.parametrize("users", [None, [{"name": "u", "user": {"token": "never sent"}}]])
def test_kubectl_proxy_needs_neither_a_user_nor_a_scheme(draft, compare, scheme, users):
    draft.cluster["server"] = f"{scheme}127.0.0.1:{draft.plain_port}"
    text = yaml.safe_dump(draft.config() | {"users": users})
    assert compare(draft.directory / draft.file("config", text.encode()))


def test_a_ca_implies_https(draft):
    path = write(draft, *_PLAIN)
    path.write_text(path.read_text().replace("https://", ""))
    assert vknode_user(path) == "system:serviceaccount:default:default"


@pytest.mark.parametrize("route", ["direct", "socks proxy"])
@pytest.mark.parametrize("wrong", ["tls-server-name", "certificate-authority-data"])
def test_a_server_that_kubectl_distrusts_is_distrusted(control_plane, draft, route, wrong):
    path = write(draft, route, *_PLAIN[1:])
    stranger = base64.b64encode(pki.issue("stranger").certificate_pem).decode()
    draft.cluster[wrong] = stranger if "data" in wrong else "other.invalid"
    path.write_text(json.dumps(draft.config()))
    assert not kubectl_user(control_plane, path)
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        vknode_user(path)


def test_a_socks_proxy_that_does_not_speak_socks_is_named(draft):
    path = write(draft, "socks proxy", *_PLAIN[1:])
    path.write_text(path.read_text().replace(f":{draft.relays.socks}\n", f":{draft.port}\n"))
    draft.relays.used.clear()
    with pytest.raises(ApiError, match=r"the SOCKS proxy|no answer"):
        vknode_user(path)


def test_a_pipe_is_read_once(draft):
    with pki.as_file(write(draft, *_PLAIN).read_bytes()) as pipe:
        path = draft.directory / "pipe"
        path.symlink_to(pipe)
        assert vknode_user(path) == vknode_user(path) == "system:serviceaccount:default:default"
