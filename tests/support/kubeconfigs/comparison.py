"""These try one kubeconfig with kubectl and with vknode. `variations` makes the kubeconfigs."""

import base64
import json
import os
import subprocess
from contextlib import closing

import anyio
import pytest

from tests.support.kubeconfigs.variations import FORMATS, ROUTES, TRUSTS, USERS, Draft
from tests.support.relays import Relays
from vknode.kube.connection import connect
from vknode.kube.kubeconfig import find_target

GROUPS = (ROUTES, TRUSTS, USERS, FORMATS)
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
