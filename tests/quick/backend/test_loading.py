import sys

import pytest

import vknode
from vknode.backend.loading import find_provider, provider_config, provider_name


def test_an_entry_point_is_found_by_name_and_gives_its_name():
    assert find_provider("Mock") is find_provider("vknode:MockProvider") is vknode.MockProvider
    assert provider_name(vknode.MockProvider) == "mock"


def test_a_module_is_looked_for_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "my_rack.py").write_text("import vknode\nclass MyRack(vknode.MockProvider): pass")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert provider_name(find_provider("my_rack:MyRack")) == "myrack"


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("moc", "one of .*mock"),
        ("nowhere:X", "No module named"),
        (f"{__file__}:X", "must name a module, without .py"),
        ("json:loads", "not a subclass"),
        ("vknode:Provider", "must implement observe, start, stop"),
    ],
)
def test_a_wrong_provider_names_the_cause(spelling, cause):
    with pytest.raises(vknode.ConfigError, match=cause):
        find_provider(spelling)


def test_the_mock_reads_the_config_file_of_gos_mock(tmp_path):
    path = tmp_path / "mock.json"
    path.write_text('{"a": {"cpu": 2, "others": {"x.io/y": "1"}, "providerID": "p://a"}}')
    description = provider_config(vknode.MockProvider, path).nodes["a"].description()
    defaults = {"memory": "256Gi", "pods": "1000", "ephemeral-storage": "1Ti"}
    assert description.capacity == {"cpu": "2", "x.io/y": "1", **defaults}
    assert description.provider_id == "p://a"


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"cpus": "2"}, "cpus: there is no such"), ({"cpu": "two"}, "not a quantity")],
)
def test_a_bad_provider_config_names_the_cause(config, cause):
    with pytest.raises(vknode.ConfigError, match=f"--provider-config.*{cause}"):
        provider_config(vknode.MockProvider, config)


def test_a_mistyped_key_draws_a_guess_and_a_missing_one_is_named():
    with pytest.raises(vknode.ConfigError, match=r"allowHostpath: .* \(is it allowHostPath\?\)"):
        provider_config(find_provider("process"), {"allowHostpath": "yes"})
    with pytest.raises(vknode.ConfigError, match="kubeconfig: it is required"):
        provider_config(find_provider("cluster"), {})


@pytest.mark.parametrize("provider", ["process", "docker"])
@pytest.mark.parametrize("size", ["10Mi", "10 MiB", "10240Ki", 10 * 2**20])
def test_a_log_size_may_be_spelled_as_for_a_kubelet(provider, size):
    assert provider_config(find_provider(provider), {"logSize": size}).log_size == 10 * 2**20


@pytest.mark.parametrize("key", ["pauseImage", "relayImage"])
def test_an_empty_image_is_refused_at_once(key):
    with pytest.raises(vknode.ConfigError, match=key):
        provider_config(find_provider("docker"), {key: " "})
