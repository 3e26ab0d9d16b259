"""A kubeconfig that works for kubectl works for vknode: as the same user, by the same route."""

import base64
import json

import pytest
import yaml

from tests.support.kubeconfigs.comparison import GROUPS, kubectl_user, vknode_user, write
from vknode.kube.errors import ApiError
from vknode.system import pki

pytestmark = pytest.mark.xdist_group("like_kubectl")
_PLAIN = tuple(next(iter(group)) for group in GROUPS)
_ONE_CHANGE = [
    (*_PLAIN[:index], name, *_PLAIN[index + 1 :])
    for index, group in enumerate(GROUPS)
    for name in list(group)[bool(index) :]
]


@pytest.mark.parametrize("choice", _ONE_CHANGE, ids=lambda names: "".join(set(names) - {*_PLAIN}))
def test_each_variation_works(draft, compare, choice):
    assert compare(write(draft, *choice))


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
