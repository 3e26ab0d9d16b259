import re
from datetime import timedelta

import pytest

from tests.support.agents import ROOT
from tests.support.hostile_yaml import aliases
from vknode import ConfigError, Settings
from vknode.cli.dev import DevSettings
from vknode.cli.flags import FlagParser
from vknode.settings.sources import GO_SPELLINGS, flag, unknown_variables
from vknode.settings.types import Taint


def from_flags(*arguments):
    return Settings(**FlagParser("run", "", Settings).read(arguments))


def from_file(tmp_path, content, name="config.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Settings(config=tmp_path / name).model_copy(update={"config": None})


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    path = tmp_path / "config.yaml"
    path.write_text("node-name: file\nping_interval: 1\nping-timeout: 1\nnode-labels: {file: a}")
    monkeypatch.setenv("VKNODE_CONFIG", str(path))
    monkeypatch.setenv("VKNODE_NODE_NAME", "variable")
    monkeypatch.setenv("VKNODE_PING_INTERVAL", "2s")
    settings = from_flags("--node-name", "flag")
    assert (settings.node_name, settings.ping_interval, settings.ping_timeout) == ("flag", 2, 1)
    assert Settings(node_labels={"own": "b"}).node_labels == {"own": "b"}


@pytest.mark.parametrize("given", ["1m30s", "90", " 90S ", "1m 30s", 90, timedelta(seconds=90)])
def test_durations(given):
    assert Settings(ping_interval=given).ping_interval == 90


def test_booleans_and_maps_as_flags():
    settings = from_flags(
        "--adopt-node",
        "--enable-node-lease=False",
        "--node-labels=a=1, b=2,",
        "--node-labels",
        "c=",
    )
    assert (settings.adopt_node, settings.enable_node_lease) == (True, False)
    assert settings.node_labels == {"a": "1", "b": "2", "c": ""}


def test_taints():
    assert from_flags("--register-with-taints=a=1:noschedule,b:NoExecute").register_with_taints == (
        Taint("a", "1", "NoSchedule"),
        Taint("b", "", "NoExecute"),
    )


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("ping_interval", "0"),
        ("ping_timeout", "-1s"),
        ("status_interval", "soon"),
        ("lease_duration", "nan"),
        ("startup_timeout", "1e30"),
        ("lease_renew_interval", "40s"),
        ("leader_elect_renew_deadline", "15s"),
        ("leader_elect_retry_period", "9s"),
        ("ping_failure_threshold", "0"),
        ("node_name", "My_Node"),
        ("node_name", "a/../b"),
        ("node_labels", "a b=1"),
        ("node_labels", "a=b c"),
        ("node_labels", "a"),
        ("node_labels", "a=1,a=2"),
        ("node_annotations", "vknode/provider=x"),
        ("register_with_taints", "a=1"),
        ("register_with_taints", "a=1:NoSchedule,a=2:NoSchedule"),
        ("capacity", "memory=32GB"),
        ("capacity", "cpu=-1"),
        ("capacity", "gpu=1"),
        ("capacity", "pods=1.5"),
        ("node_ip", "127.0.0.1,127.0.0.2"),
        ("node_ip", "localhost"),
        ("cluster_dns", "kube-dns"),
        ("cluster_domain", "cluster local"),
        ("metrics_addr", "10255"),
        ("log_level", "loud"),
        ("adopt_node", "maybe"),
    ],
)
def test_a_bad_value_is_one_line_that_names_the_setting_and_the_value(setting, value):
    with pytest.raises(ConfigError) as caught:
        Settings(**{setting: value})
    (line,) = str(caught.value).splitlines()
    assert line.startswith(f"{flag(setting)} {value!r}: ")


def test_every_problem_is_reported_at_once():
    with pytest.raises(ConfigError) as caught:
        Settings(ping_interval=0, lease_renew_interval=50, pign_timeout=1)
    assert len(str(caught.value).splitlines()) == 3


def test_election_refuses_to_delete_the_node():
    with pytest.raises(ConfigError, match="--delete-node-on-exit"):
        Settings(leader_elect=True, delete_node_on_exit=True)


@pytest.mark.parametrize(
    ("settings", "other"),
    [
        ({"nodes": 100, "node_name": "n" * 61}, "--node-name"),
        ({"provider_id": "x://1", "nodes": 2}, "--nodes"),
        ({"tls_cert_file": "crt"}, "--tls-private-key-file"),
        ({"rotate_server_certificates": True, "tls_cert_file": "crt"}, "--rotate-server"),
    ],
)
def test_settings_that_clash_are_refused(settings, other):
    with pytest.raises(ConfigError, match=other):
        Settings(**settings)


def test_a_mistyped_flag_gets_a_suggestion():
    with pytest.raises(ConfigError, match="is it --node-name"):
        from_flags("--node-nmae=a")


def test_the_spellings_of_gos_virtual_kubelet(monkeypatch):
    monkeypatch.setenv("DEFAULT_NODE_NAME", "go")
    monkeypatch.setenv("VKUBELET_POD_IP", "127.0.0.9")
    monkeypatch.setenv("VKUBELET_TAINT_KEY", "k")
    monkeypatch.setenv("VKUBELET_TAINT_EFFECT", "NoExecute")
    settings = Settings()
    assert (settings.node_name, settings.node_ip) == ("go", ("127.0.0.9",))
    assert settings.register_with_taints == (Taint("k", None, "NoExecute"),)
    assert from_flags("--nodename", "flag").node_name == "flag"
    monkeypatch.setenv("VKNODE_NODE_NAME", "ours")
    assert Settings().node_name == "ours"


def test_service_links_are_ignored_and_typos_are_found(monkeypatch):
    clean = Settings()
    for name, value in {
        "VKNODE_PORT": "tcp://127.0.0.1:80",
        "VKNODE_KUBELET_PORT": "tcp://127.0.0.1:80",
        "VKNODE_PORT_80_TCP_ADDR": "127.0.0.1",
        "VKNODE_SERVICE_HOST": "127.0.0.1",
        "VKNODE_NODE_NAME": " ",
        "VKNODE_NODE_NMAE": "a",
    }.items():
        monkeypatch.setenv(name, value)
    assert Settings() == clean
    assert unknown_variables(Settings.model_fields) == ["VKNODE_NODE_NMAE"]


TEXT = "Node-Name: a\n\nadopt_node: yes\ncapacity: {cpu: 2}\nnode-labels: {v: 1.10, gpu: no}\nos:\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_was_typed_however_it_was_saved(tmp_path, encoding):
    assert from_file(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding)) == Settings(
        node_name="a", adopt_node=True, capacity="cpu=2", node_labels="v=1.10,gpu=no"
    )


def test_empty_files_and_tabs(tmp_path):
    assert from_file(tmp_path, "node-name:\ta\t\n").node_name == "a"
    assert from_file(tmp_path, "") == from_file(tmp_path, "# nothing\n") == Settings()
    assert from_file(tmp_path, '{\n\t"node-name": "a"\n}', "config.json").node_name == "a"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("node-name: a\nnode-name: b", "given twice"),
        ("node-name: a\nnode_name: b", "given twice"),
        ("node-nmae: a", "--node-nmae: there is no such setting"),
        ("- a", "must hold keys and values"),
        ("a: [", "line 2"),
        pytest.param("#" * 2_000_000, "larger than 1 MiB", id="huge"),
        pytest.param("a: " + "[" * 500_000, "maximum .* depth", id="deep"),
        pytest.param(aliases("[{}]", "node-name: *a10"), "aliases expand", id="aliases"),
        pytest.param(aliases("{{<<: [{}]}}", "<<: *a10"), "aliases expand", id="merges"),
        pytest.param("node-name: &a [*a]", "aliases expand", id="cycle"),
        pytest.param(
            f"node-name: [&a {'x' * 500_000}, {'*a, ' * 30}]",
            r"^--node-name .{,200}$",
            id="wide",
        ),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        from_file(tmp_path, content)


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        Settings(config=tmp_path / "missing")


def test_the_manual_lists_exactly_the_settings_with_their_defaults():
    manual = (ROOT / "docs" / "configuration.md").read_text()
    rows = {
        match[0]: match[1:]
        for match in re.findall(r"^\| `(--[a-z-]+)` \|(.*?)\| (.*) \|$", manual, re.M)
    }
    expected = {}
    for name, field in DevSettings.model_fields.items():
        plain = isinstance(field.default, str | int)
        expected[flag(name)] = (
            f" `{str(field.default).lower()}` " if plain else " ",
            field.description,
        )
    assert {
        key: (default, text.replace("`", "")) for key, (default, text) in rows.items()
    } == expected
    assert [old for old in GO_SPELLINGS if f"`{old}`" not in manual] == []
