"""The command line of Go's virtual-kubelet, given to vknode."""

import pytest

from tests.support.agents import run_vknode
from vknode import ConfigError, Settings
from vknode.cli.flags import FlagParser
from vknode.settings.types import Taint


def from_flags(*arguments):
    return Settings(**FlagParser("run", "", Settings).read(arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        "--klog.v 2",
        "--klog.v=4",
        "--klog.vmodule=reflector=6",
        "--klog.logtostderr",
        "--klog.logtostderr=false",
        "--klog.alsologtostderr",
        "--klog.alsologtostderrthreshold INFO",
        "--klog.stderrthreshold ERROR",
        "--klog.legacy_stderr_threshold_behavior=false",
        "--klog.add_dir_header",
        "--klog.one_output",
        "--klog.skip_headers",
        "--klog.skip_log_headers",
        "--klog.log_backtrace_at main.go:1",
        "--klog.log_file unused.log",
        "--klog.log_dir unused",
        "--klog.log_file_max_size 10",
        "--trace-exporter jaeger --trace-exporter ocagent",
        "--trace-sample-rate=always",
        "--trace-service-name vk",
        "--trace-tag a=1 --trace-tag b=2",
        "--stream-creation-timeout 1m",
        "--namespace default",
    ],
)
def test_a_flag_for_a_part_that_we_lack_changes_nothing_and_is_reported(arguments):
    parser = FlagParser("run", "", Settings)
    given = parser.read([*arguments.split(), "--nodename", "a"])
    assert Settings(**given) == Settings(node_name="a")
    assert [item.flag for item in parser.ignored] == [arguments.replace("=", " ").split()[0]]


@pytest.mark.parametrize(
    ("given", "level"),
    [
        ("warn", "warning"),
        (" WARN ", "warning"),
        ("trace", "debug"),
        ("fatal", "error"),
        ("Panic", "error"),
    ],
)
def test_a_log_level_of_gos_becomes_our_nearest(given, level):
    assert from_flags("--log-level", given).log_level == level


@pytest.mark.parametrize("zero", ["0", "0s", " 0M "])
def test_a_duration_of_zero_means_the_default_where_go_allows_it(zero):
    flags = ["--startup-timeout", "--full-resync-period", "--stream-idle-timeout"]
    settings = from_flags(*(f"{flag}={zero}" for flag in flags))
    assert settings.startup_timeout is None
    assert settings.full_resync_period == 60
    assert settings.stream_idle_timeout == 4 * 3600


def test_an_empty_metrics_address_means_off():
    assert from_flags("--metrics-addr", "").metrics_addr is None


def test_taint_sets_the_key_of_the_default_taint_unless_the_variable_does(monkeypatch):
    def taints():
        return from_flags("--taint", " example.com/virtual ").register_with_taints

    assert taints() == (Taint("example.com/virtual", None, "NoSchedule"),)
    monkeypatch.setenv("VKUBELET_TAINT_VALUE", "yes")
    monkeypatch.setenv("VKUBELET_TAINT_EFFECT", "noexecute")
    assert taints() == (Taint("example.com/virtual", "yes", "NoExecute"),)
    monkeypatch.setenv("VKUBELET_TAINT_KEY", "variable")
    assert taints() == (Taint("variable", "yes", "NoExecute"),)


@pytest.mark.parametrize(
    ("arguments", "way_out"),
    [
        ("--taint a=b:NoSchedule", "use --register-with-taints"),
        ("--taint a --register-with-taints b:NoSchedule", "list every taint in that flag"),
        ("--klog.logtostderr=False --klog.log_file vk.log", "redirect standard error"),
        ("--klog.log_dir logs --klog.logtostderr=0", "redirect standard error"),
    ],
)
def test_a_flag_that_cannot_be_ignored_is_refused_with_the_way_to_do_it(arguments, way_out):
    with pytest.raises(ConfigError, match=way_out):
        from_flags(*arguments.split())


def test_version_is_also_a_command():
    assert run_vknode("version").stdout.startswith("vknode 0.")
