import re
import signal
import subprocess
import sys

import pytest

from tests.support.agents import flags, run_vknode
from tests.support.api import condition, edited
from tests.support.waiting import until
from vknode import Settings
from vknode.cli.flags import TOPICS, FlagParser
from vknode.cli.leader import LeaderSettings
from vknode.dev.settings import DevSettings


def test_help_and_version_need_no_client_library():
    assert "dev" in run_vknode().stdout
    assert run_vknode("--version").stdout.startswith("vknode 0.")
    command = [sys.executable, "-X", "importtime", "-m", "vknode", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--lease-duration" in done.stdout
    assert "kubernetes_asyncio" not in done.stderr


def test_an_agent_on_the_mock_imports_no_other_command_or_provider():
    script = "import sys, vknode.cli.main, vknode.agent, vknode.providers.mock; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = ("psutil", "vknode.dev", "vknode.cli.doctor", "vknode.providers.")
    imported = [name for name in modules if name.startswith(unwanted)]
    assert [name for name in imported if not name.startswith("vknode.providers.mock")] == []


@pytest.mark.parametrize(
    ("command", "model"),
    [("run", Settings), ("doctor", Settings), ("dev", DevSettings), ("leader", LeaderSettings)],
)
def test_help_has_examples_that_parse(command, model):
    examples = re.findall(rf"^  vknode {command} (.*)", run_vknode(command, "--help").stdout, re.M)
    assert examples
    for example in examples:
        assert model(**FlagParser(command, "", model).read(example.partition(" -- ")[0].split()))


def test_the_help_of_dev_does_not_show_the_defaults_of_run():
    ports = ["10250" in run_vknode(command, "--help").stdout for command in ("run", "dev")]
    assert ports == [True, False]


def test_every_setting_but_the_node_groups_has_a_flag_under_one_topic():
    names = [name for topic in TOPICS.values() for name in topic]
    fields = DevSettings.model_fields | LeaderSettings.model_fields
    assert sorted([*names, "node_groups"]) == sorted(fields)


def test_bad_settings_exit_2_with_a_line_each():
    done = run_vknode("--ping-interval=0", "--capacity", "cpu=lots")
    assert done.returncode == 2
    assert [line.split()[1] for line in done.stderr.splitlines()] == [
        "--capacity",
        "--ping-interval",
    ]


def test_the_mock_is_no_default_for_a_remote_cluster(node_kubeconfig, tmp_path):
    remote = edited(node_kubeconfig, tmp_path / "remote", server="https://cluster.invalid")
    done = run_vknode("--kubeconfig", remote)
    assert (done.returncode, "--provider: required" in done.stderr) == (2, True)


def test_a_foreign_node_exits_1(api, name, agent_settings):
    api.create("/api/v1/nodes", {"metadata": {"name": name}})
    done = run_vknode(*flags(agent_settings))
    assert (done.returncode, "--adopt-node" in done.stderr) == (1, True)
    assert "Traceback" not in done.stderr


def test_an_unreachable_server_is_waited_for_with_one_line(api, name, start_agent, proxy, logs):
    proxy.cut()
    start_agent(kubeconfig=proxy.kubeconfig)
    line = until(lambda: logs.named("cluster.connect_failed"), "the warning")[0]
    assert "waiting for the API server" in line["error"]
    proxy.heal()
    api.wait_ready(name)


def test_the_startup_timeout_says_what_was_missing(start_agent, node_kubeconfig, tmp_path, logs):
    closed = edited(node_kubeconfig, tmp_path / "closed", server="https://127.0.0.1:1")
    error = str(start_agent(kubeconfig=closed, startup_timeout="1s").failure())
    assert "--startup-timeout" in error
    assert "cannot reach https://127.0.0.1:1" in error
    assert len(logs.named("cluster.connect_failed")) == 1


def assert_stops_cleanly(agent, number, timeout=2):
    agent.send_signal(number)
    assert agent.wait(timeout) == 0
    assert "Traceback" not in agent.output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_exits_0_and_leaves_the_node(api, name, spawn_agent, monkeypatch, number):
    monkeypatch.setenv("VKNODE_TYPO", "1")
    agent = spawn_agent()
    api.wait_ready(name)
    assert_stops_cleanly(agent, number)
    assert agent.logged("settings.unknown_variable")[0]["variable"] == "VKNODE_TYPO"
    assert agent.logged("agent.starting")[0]["server"].startswith("https://127.0.0.1:")
    assert '"level": "error"' not in agent.output
    assert api.node(name)


@pytest.mark.parametrize("provider", ["InAnyioThread", "InAsyncioThread"])
def test_a_ping_stuck_in_a_thread_times_out_is_not_repeated_and_does_not_delay_exit(
    api, name, spawn_agent, provider
):
    agent = spawn_agent(
        provider=f"tests.support.stuck:{provider}", ping_interval="200ms", ping_timeout="200ms"
    )
    until(lambda: condition(api.node(name)).get("reason") == "ProviderNotReady", "NotReady")
    assert len(agent.logged("ping.entered")) == 1
    assert_stops_cleanly(agent, signal.SIGTERM, timeout=5)


def test_a_blocked_event_loop_is_shown_with_its_stack_and_cannot_prevent_the_exit(spawn_agent):
    agent = spawn_agent(provider="tests.support.stuck:OnTheLoop", drain_timeout="100ms")
    agent.wait_logged("ping.entered")
    until(
        lambda: any(
            "time.sleep(600)" in line["stack"] for line in agent.logged("event_loop.blocked")
        ),
        "the stack of the blocking call",
    )
    assert_stops_cleanly(agent, signal.SIGTERM, timeout=5)


def test_a_killed_agent_leaves_no_key_in_the_temporary_directory(spawn_agent, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    agent = spawn_agent({"TMPDIR": str(temporary)})
    agent.wait_logged("node.ready")
    agent.kill()
    assert list(temporary.iterdir()) == []
