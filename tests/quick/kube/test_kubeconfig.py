import os

import pytest
import yaml

from vknode import ConfigError
from vknode.kube.kubeconfig import find_target


def write(path, name, *, user=None, current=True, server=None):
    config = {
        "current-context": name if current else "",
        "contexts": [{"name": name, "context": {"cluster": name, "user": "shared"}}],
        "clusters": [{"name": name, "cluster": {"server": server or f"https://{name}.invalid"}}],
        "users": [{"name": "shared", "user": user or {"token": name}}],
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(config))
    return path


def test_the_first_file_wins_and_missing_or_empty_ones_are_passed_over(tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    paths = [
        tmp_path / "missing",
        tmp_path / "empty",
        write(tmp_path / "a", "a", current=False),
        write(tmp_path / "b", "b"),
        write(tmp_path / "c", "c"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    target = find_target(None, None)
    assert (target.server, target.user) == ("https://b.invalid", {"token": "a"})
    assert find_target(None, "c").server == "https://c.invalid"


def test_paths_are_relative_to_their_own_file(tmp_path):
    user = {"tokenFile": "token", "exec": {"command": "./plugin"}}
    target = find_target(write(tmp_path / "dir" / "config", "a", user=user), None)
    assert target.user["tokenFile"] == str(tmp_path / "dir" / "token")
    assert target.user["exec"]["command"] == str(tmp_path / "dir" / "plugin")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = write(tmp_path / "config", "a")
    clean = find_target(path, None)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert find_target(path, None) == clean


def test_a_pod_uses_its_service_account(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    target = find_target(None, None)
    assert target.server == "https://[::1]:6443"
    assert target.user["tokenFile"].endswith("serviceaccount/token")
    assert find_target(None, target.context) == target


def test_mistakes_name_the_cause_and_no_credential(tmp_path):
    def message(path=None, context=None):
        with pytest.raises(ConfigError) as caught:
            find_target(path, context)
        return str(caught.value)

    assert "vknode dev" in message()
    assert "No such file" in message(tmp_path / "missing")
    assert "has no context 'b'; its contexts are: a" in message(write(tmp_path / "c", "a"), "b")
    assert "impersonation" in message(write(tmp_path / "c", "a", user={"as": "x"}))
    (tmp_path / "c").write_text("users:\n- token: hunter2: x\n")
    assert message(tmp_path / "c").endswith("not a valid kubeconfig (line 2)")
