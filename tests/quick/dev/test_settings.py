"""What `dev` refuses before anything starts."""

import pytest

from vknode import ConfigError, MockProvider, Settings
from vknode.backend.loading import provider_spec
from vknode.dev.blueprint import make_blueprint
from vknode.dev.dump import read_dump
from vknode.dev.settings import DevSettings

NODE = "{apiVersion: v1, kind: Node, metadata: {name: n}}"
RUN = {"rules": [{"image": "app:*", "run": "./app"}]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "it holds no object"),
        (b"a: b", "each object must have apiVersion, kind and metadata.name"),
        (b"{apiVersion: v1, kind: List, items: [3]}", "each object must have"),
        (b"{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: 3}", "Pod p: spec must be keys"),
        (b"{apiVersion: v1, kind: Node, metadata: {name: n, labels: [a=b]}}", "labels must be"),
        (b"a: [", "while parsing"),
        (b"\0\0\xed\xda\x0c\xed", "save a snapshot with --format=k8s"),
    ],
)
def test_a_file_that_is_no_dump_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "dump").write_bytes(content)
    with pytest.raises(ConfigError, match=f"--load .*{cause}"):
        read_dump(tmp_path / "dump")


def test_a_dump_may_mix_objects_and_lists_and_its_events_are_left_out(tmp_path):
    from_the_api = "{apiVersion: v1, kind: PodList, items: [{metadata: {name: p}}]}"
    event = "{apiVersion: v1, kind: Event, metadata: {name: e}}"
    (tmp_path / "dump").write_text("\n---\n".join(["", NODE, from_the_api, event, ""]))
    assert [obj["kind"] for obj in read_dump(tmp_path / "dump")] == ["Node", "Pod"]


def test_a_dump_goes_neither_with_other_nodes_nor_to_a_real_provider(tmp_path):
    (tmp_path / "dump").write_text(NODE)
    with pytest.raises(ConfigError, match="--nodes: cannot go with a --load that has Nodes"):
        make_blueprint(None, DevSettings(load=tmp_path / "dump", nodes=2))
    (tmp_path / "dump").write_text("{apiVersion: v1, kind: Pod, metadata: {name: p}}")
    with pytest.raises(ConfigError, match="would run another cluster's pods for real"):
        make_blueprint(None, DevSettings(load=tmp_path / "dump", provider="process"))


@pytest.mark.parametrize("flag", ["detach", "stop"])
def test_a_cluster_in_the_background_needs_a_directory(flag):
    with pytest.raises(ConfigError, match=f"--{flag}: needs --cluster-dir"):
        DevSettings(**{flag: True})


def test_only_dev_runs_a_command_by_a_rule():
    with pytest.raises(ConfigError, match="only `vknode dev` runs a command"):
        provider_spec(None, Settings(provider_config=RUN))


def test_a_rule_must_say_which_containers_run_its_command():
    with pytest.raises(ConfigError, match="add `image`, `selector` or `containers`"):
        provider_spec(None, DevSettings(provider_config={"rules": [{"run": "./app"}]}))


def test_a_subclass_of_the_mock_is_not_replaced_in_silence():
    class Own(MockProvider):
        pass

    with pytest.raises(ConfigError, match="no subclass"):
        make_blueprint(Own, DevSettings(provider_config=RUN))
