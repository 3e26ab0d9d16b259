"""The manual's examples that have a cluster of their own."""

import re
import subprocess
import sys

import pytest

from tests.dev.manual import blocks, running, save_files
from tests.support.waiting import until
from vknode import ConfigError
from vknode.testing import DevCluster

pytestmark = pytest.mark.slow


def test_an_operator_in_a_process_pod_handles_a_custom_resource(tmp_path):
    command, script = blocks("Run an operator for real")
    with running(command, tmp_path) as dev:
        dev.sh(script)
        assert "Handler 'reply' succeeded" in dev.sh("kubectl logs greeter")
        assert re.search(r"^greeter +\d+m +[1-9]\d+Mi", dev.sh("kubectl top pods"), re.M)
        assert dev.items("/apis/storage.k8s.io/v1/storageclasses") == []
        dev.sh("kubectl expose pod/greeter --port=8080")
        until(lambda: re.search("default/greeter.*loopback.*--node-ip", dev.output), "the warning")


def test_without_pod_api_server_a_pod_gets_the_address_of_the_service():
    with DevCluster("process", disable="pod-api-server") as dev:
        command = "printenv", "KUBERNETES_SERVICE_HOST"
        dev.kubectl("run", "p", "--image=none", "--restart=Never", "--command", "--", *command)
        dev.kubectl("wait", "pod/p", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=60s")
        assert dev.kubectl("logs", "p") == "10.96.0.1\n"


def test_the_fixture_gives_a_users_test_its_cluster(tmp_path):
    save_files(tmp_path)
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-pno:looptime_plugin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert "1 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"provider": "process", "nodes": 2}, "single node"),
        ({"disable": "storage,dns"}, "--disable 'dns': .*'metrics-api'"),
        ({"component_arg": "kubelet=--v=2"}, "NAME is one of etcd"),
        ({"component_arg": "etcd"}, "must be NAME=FLAG"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(settings, message):
    with pytest.raises(ConfigError, match=message):
        DevCluster(**settings)
