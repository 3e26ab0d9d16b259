"""Variables are built when their container starts."""

import sys
import time
from pathlib import Path

import pytest

from tests.support.space import container, status_of, terminated, waiting
from tests.support.waiting import until


def until_touched(host, name, code, **fields):
    """Prints $V, and exits when the test says so."""
    file = host.directory / name
    script = f"echo $V; while ! rm {file} 2>/dev/null; do sleep 0.1; done; exit {code}"
    return host.sh(script, name, **fields), file


def restarted(name):
    return lambda pod: (
        status_of(pod, name)["restartCount"] and "running" in status_of(pod, name)["state"]
    )


def test_a_missing_source_holds_only_its_own_container_also_under_a_new_agent(process):
    space = process.space
    space.create("configmaps", "map", data={"V": "1"})
    first, end_first = until_touched(
        process, "first", 3, envFrom=[{"configMapRef": {"name": "map"}}]
    )
    second, end_second = until_touched(process, "second", 3)
    process.run(first, second, restartPolicy="OnFailure")
    space.wait_ready()
    space.api.delete(space.path("configmaps", "map"))
    process.agent.kill()
    process.start()
    end_second.touch()
    space.wait(restarted("second"), "the restart")
    end_first.touch()
    assert (
        waiting(space.wait_reason("CreateContainerConfigError"))["message"]
        == 'configMap "map" not found'
    )


def test_a_deleted_service_account_is_named(process):
    space = process.space
    space.create("serviceaccounts", "retired")
    main, end = until_touched(process, "main", 3)
    process.run(main, restartPolicy="OnFailure", serviceAccountName="retired")
    space.wait_ready()
    space.api.delete(space.path("serviceaccounts", "retired"))
    process.agent.kill()
    process.start()
    end.touch()
    assert "retired" in until(lambda: space.events("FailedMount"), "a Warning")[0]["message"]


def test_an_init_container_runs_while_a_later_one_waits_for_its_secret(process):
    space, file = process.space, process.directory / "touched"
    main = process.idler(envFrom=[{"secretRef": {"name": "late"}}])
    process.run(main, initContainers=[process.sh(f"touch {file}", "init")])
    pod = space.wait_reason("CreateContainerConfigError")
    assert (terminated(pod, "init")["exitCode"], file.exists()) == (0, True)
    space.create("secrets", "late", stringData={"V": "1"})
    space.wait_ready()


def test_each_start_reads_its_variables_anew(process):
    space = process.space
    space.create("secrets", "secret", stringData={"V": "old"})
    main, end = until_touched(process, "main", 0, envFrom=[{"secretRef": {"name": "secret"}}])
    process.run(main)
    space.wait_ready()
    space.api.patch(space.path("secrets", "secret"), {"stringData": {"V": "new"}})
    time.sleep(1.1)  # starts within a second share a read
    end.touch()
    space.wait(restarted("main"), "the restart")
    assert until(process.logs, "its output") == "new\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_expansion_is_bounded(space, spawn_agent):
    agent = spawn_agent()
    space.run("plain")
    space.wait_ready("plain")

    def peak():
        status = Path(f"/proc/{agent.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    before = peak()
    doubling = [{"name": f"A{n + 1}", "value": f"$(A{n})$(A{n})"} for n in range(27)]
    space.run("deep", containers=[container(env=[{"name": "A0", "value": "x"}, *doubling])])
    copies = [{"name": f"B{n}", "value": "$(A16)."} for n in range(5000)]
    space.run(
        "wide", containers=[container(env=[{"name": "A0", "value": "x"}, *doubling[:16], *copies])]
    )
    for name, limit in (("deep", "128 KiB"), ("wide", "16 MiB")):
        assert limit in waiting(space.wait_reason("CreateContainerConfigError", name))["message"]
    assert peak() - before < 100 * 2**20


def test_pods_can_be_given_another_address_of_the_api_server(process):
    process.start({"pod_api_server": " HTTPS://api.example.test:6443/ "})
    script = "echo $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT $KUBERNETES_PORT"
    shown = process.output(process.sh(script))
    assert shown == "api.example.test 6443 tcp://api.example.test:6443\n"
