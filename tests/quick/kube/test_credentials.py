"""Credentials that expire, against a real API server."""

import base64
import json
import os
import sys
from datetime import UTC, datetime, timedelta

import anyio
import pytest

from tests.support.api import edited
from vknode import ConfigError
from vknode.kube import credentials
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import Target, find_target
from vknode.kube.proxies import proxy_for

pytestmark = pytest.mark.real_time


@pytest.fixture
def token(control_plane):
    return control_plane.kubectl("create", "token", "default").strip()


@pytest.fixture
def connect_as(control_plane, tmp_path):
    def connect_as(user):
        path = edited(control_plane.kubeconfig, tmp_path / "kubeconfig", user=user)
        return connect(lambda: find_target(path, None))

    return connect_as


def certificate(control_plane, user):
    entry = json.loads(control_plane.kubeconfig_for(user).read_text())["users"][0]["user"]
    return [
        base64.b64decode(entry[f"client-{part}-data"]).decode() for part in ("certificate", "key")
    ]


def plugin(script):
    command = {"command": sys.executable, "args": ["-c", script]}
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **command}}


async def whoami(connection):
    review = await connection.requests.create(
        "/apis/authentication.k8s.io/v1/selfsubjectreviews", {}
    )
    return review["status"]["userInfo"]["username"]


async def become(connection, user):
    with anyio.fail_after(20):
        while await whoami(connection) != user:  # noqa: ASYNC110
            await anyio.sleep(0.1)


async def test_a_token_file_is_read_again_after_a_401(connect_as, tmp_path, token):
    (tmp_path / "token").write_text("expired\n")
    async with connect_as({"tokenFile": "token"}) as connection:
        (tmp_path / "token").write_text(f"\ufeff{token}\r\n")
        assert await whoami(connection) == "system:serviceaccount:default:default"


async def test_credentials_that_stay_wrong_say_so(connect_as):
    async with connect_as({"token": "wrong"}) as connection:
        with pytest.raises(ApiError, match="does not accept these credentials"):
            await whoami(connection)


async def test_a_rotated_certificate_is_picked_up(control_plane, connect_as, tmp_path, monkeypatch):
    def rotate(user):
        (tmp_path / "pair.pem").write_text("".join(certificate(control_plane, user)))

    monkeypatch.setattr(credentials, "_REREAD_FILES", 0.1)
    rotate("old")
    async with connect_as(
        {"client-certificate": "pair.pem", "client-key": "pair.pem"}
    ) as connection:
        assert await whoami(connection) == "old"
        rotate("new")
        await become(connection, "new")


async def test_a_plugin_runs_again_before_expiry_and_a_failure_keeps_the_old_result(
    control_plane, connect_as, tmp_path, token, logs
):
    answer = tmp_path / "answer"
    soon = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
    answer.write_text(json.dumps({"status": {"token": token, "expirationTimestamp": soon}}))
    async with connect_as(plugin(f"print(open({str(answer)!r}).read())")) as connection:
        answer.unlink()
        with anyio.fail_after(20):
            while not logs.named("credentials.reload_failed"):  # noqa: ASYNC110
                await anyio.sleep(0.1)
        assert await whoami(connection) == "system:serviceaccount:default:default"
        pem, key = certificate(control_plane, "renewed")
        answer.write_text(
            json.dumps({"status": {"clientCertificateData": pem, "clientKeyData": key}})
        )
        await become(connection, "renewed")


async def test_a_plugin_that_hangs_is_killed(connect_as, tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_PLUGIN_TIMEOUT", 2)
    pid = tmp_path / "pid"
    script = f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w')); time.sleep(60)"
    with pytest.raises(ConfigError, match="gave no answer"):
        async with connect_as(plugin(script)):
            pass
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_the_proxy_is_chosen_as_kubectl_would(monkeypatch):
    def proxy(server, **cluster):
        return proxy_for(Target("c", {"server": server, **cluster}, {}))

    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", "inside.invalid, *.Below.invalid,fd00::/8")
    assert proxy("https://a.inside.invalid") is proxy("https://a.below.invalid") is None
    assert proxy("https://[fd00::1]:6443") is None
    assert proxy("https://below.invalid") == proxy("https://notinside.invalid") is not None
    assert proxy("https://outside.invalid") == "http://127.0.0.1:1"
    assert proxy("https://inside.invalid") is proxy("https://127.0.0.1") is None
    assert proxy("https://inside.invalid", **{"proxy-url": "http://own"}) == "http://own"
