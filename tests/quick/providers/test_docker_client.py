"""Finding the engine and the host's logins, as the `docker` command does."""

import base64
import hashlib
import json
import os
from types import SimpleNamespace

import pytest

from vknode.providers.docker.client_config import host_logins
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.pull_records import PullRecords

pytestmark = pytest.mark.real_time

LOGIN = {"username": "me", "password": "p:w"}
HELPER = """#!/bin/sh
case `cat` in
    https://index.docker.io/v1/) echo '{"Username": "me", "Secret": "p:w"}';;
    token.example) echo '{"Username": "<token>", "Secret": "t"}';;
    *) echo credentials not found in native keychain; exit 1;;
esac
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """Writes `config.json`, beside the contexts `one`, `two` and `remote`."""
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    monkeypatch.delenv("DOCKER_CONTEXT", raising=False)
    for name, host in {"one": "unix:///one", "two": "unix:///two", "remote": "ssh://x"}.items():
        directory = tmp_path / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
        directory.mkdir(parents=True)
        (directory / "meta.json").write_text(json.dumps({"Endpoints": {"docker": {"Host": host}}}))
    return lambda **content: (tmp_path / "config.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("variables", "host"),
    [
        ({}, "unix:///one"),
        ({"DOCKER_CONTEXT": "two"}, "unix:///two"),
        ({"DOCKER_CONTEXT": "default"}, "unix:///var/run/docker.sock"),
        ({"DOCKER_CONTEXT": "two", "DOCKER_HOST": "unix:///own"}, "unix:///own"),
    ],
)
def test_the_engine_is_chosen_in_the_docker_commands_order(settings, monkeypatch, variables, host):
    settings(currentContext="one")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert DockerConfig().host == host


@pytest.mark.parametrize(("context", "words"), [("absent", "'absent'"), ("remote", "ssh://x")])
def test_a_context_that_cannot_be_used_is_named(settings, context, words):
    settings(currentContext=context)
    with pytest.raises(ValueError, match=words):
        DockerConfig()
    assert DockerConfig(host="unix:///own").host == "unix:///own"


async def test_a_stored_login_is_only_for_its_registry(settings):
    settings(auths={"https://index.docker.io/v1/": {"auth": base64.b64encode(b"me:p:w").decode()}})
    assert await host_logins("team/app") == [LOGIN]
    assert await host_logins("other.example/app") == []


async def test_a_credential_helper_is_asked(settings, tmp_path, monkeypatch):
    (helper := tmp_path / "docker-credential-test").write_text(HELPER)
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    settings(credsStore="test", credHelpers={"broken.example": "absent"})
    assert await host_logins("team/app") == [LOGIN]
    assert await host_logins("token.example/app") == [{"identitytoken": "t"}]
    assert await host_logins("other.example/app") == []
    with pytest.raises(OSError, match="docker-credential-absent"):
        await host_logins("broken.example/app")


async def test_an_image_is_private_from_the_start_of_its_pull_until_an_open_one(tmp_path):
    async def allows(logins, repository="r"):
        later_agent = PullRecords(SimpleNamespace(state_dir=tmp_path))
        return await later_agent.allow("id", repository, {"r"}, logins)

    records = PullRecords(SimpleNamespace(state_dir=tmp_path))
    assert await allows([])
    async with records.pending("r"):
        assert not await allows([])
        await records.add("id", "r", LOGIN)
    assert await allows([LOGIN])
    assert not await allows([LOGIN | {"password": "guess"}])
    assert not await allows([], repository="its-id")
    assert "p:w" not in (tmp_path / "pulls.json").read_text()
    await records.add("id", "r", None)
    assert await allows([])
