"""The manual's examples that have a cluster of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.agents import processes_using
from tests.support.manual import blocks, running, save_files
from tests.support.waiting import until
from vknode import ConfigError
from vknode.testing import DevCluster


def test_an_operator_in_a_process_pod_handles_a_custom_resource(tmp_path):
    command, script = blocks("Every pod as a process")
    with running(command, tmp_path) as dev:
        dev.sh(script)
        assert "Handler 'reply' succeeded" in dev.sh("kubectl logs greeter")
        assert re.search(r"^greeter +\d+m +[1-9]\d+Mi", dev.sh("kubectl top pods"), re.M)
        assert dev.items("/apis/storage.k8s.io/v1/storageclasses") == []
        dev.sh("kubectl expose pod/greeter --port=8080")
        until(lambda: "198.1" in dev.sh("kubectl get endpointslices"), "an endpoint")


def test_the_commands_for_scale_and_for_ci(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "KUBECACHEDIR": str(tmp_path)}
    options = {"cwd": tmp_path, "env": env, "text": True, "timeout": 240}
    assert "successfully rolled out" in subprocess.check_output(
        ["sh", "-c", *blocks("Scale")], **options
    )
    assert " Ready " in subprocess.check_output(["sh", "-c", *blocks("In CI")], **options)
    assert processes_using(tmp_path) == []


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
