"""Each way in which the docs run the agent on kind. The tests of a class share one installation."""

from contextlib import contextmanager

import pytest

from tests.kind.cluster import (
    REAL_NODES,
    addresses,
    documented,
    is_ready,
    leader,
    refused_routes,
    remove_node,
    run_of,
    uninstall_chart,
    wait_for_node,
    wait_for_successor,
)
from tests.kind.lab.machine import CHECKOUT, OFF_LINK_ADDRESS
from tests.support.api import condition
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("diagnosis")

LOG = "a line of the pod's log"


def kube_proxies(machine):
    """Returns the pods of kube-proxy, by the name of their node."""
    pods = machine.items("pods", "--namespace=kube-system", "--selector=k8s-app=kube-proxy")
    return {pod["spec"].get("nodeName"): pod for pod in pods}


def check_kubectl_logs(machine):
    """Has the pod `hello` log a line, and waits for kubectl to show it."""
    machine.kubectl("annotate", "pod/hello", f"mock.vknode/log={LOG}")
    until(lambda: LOG in machine.kubectl("logs", "hello"), "the pod's new log line")


@contextmanager
def agent_on_the_host(machine, command, name):
    with machine.running(command) as check_running:

        def has_started():
            check_running()
            return machine.sh_on_kind(f"kubectl get node {name} 2> /dev/null || true")

        until(has_started, f"the cluster and its node {name}", timeout=600)
        wait_for_node(machine, name)
        yield name
        check_running()
    remove_node(machine, name)


@pytest.fixture
def hello(machine, node):
    """Runs the docs' pod on the virtual node."""
    machine.sh(documented("kubectl run hello"))
    yield
    machine.kubectl("delete", "pod/hello", "--timeout=1m")


class AnyAgent:
    """A subclass has the fixture `node`, which runs an agent and gives the name of its Node."""

    def test_a_pod_runs_on_the_virtual_node_and_kubectl_shows_its_log(self, machine, node, hello):
        pod = machine.get("pod/hello")
        assert pod["spec"]["nodeName"] == node
        assert is_ready(pod)
        check_kubectl_logs(machine)

    def test_kindnet_can_add_its_routes_on_every_real_node(self, machine, node):
        assert refused_routes(machine) == []

    def test_a_rollout_of_kube_proxy_finishes(self, machine, node):
        until(lambda: node in kube_proxies(machine), "kube-proxy's pod on the virtual node")
        before = kube_proxies(machine)
        rollout = ["--namespace=kube-system", "rollout"]
        machine.kubectl(*rollout, "restart", "daemonset/kube-proxy")
        machine.kubectl(*rollout, "status", "daemonset/kube-proxy", "--timeout=90s")
        after = kube_proxies(machine)
        for name in REAL_NODES:
            assert after[name]["metadata"]["uid"] != before[name]["metadata"]["uid"]
            assert is_ready(after[name])


class ElectedAgents(AnyAgent):
    def test_a_standby_takes_over_without_disturbing_the_node_or_its_pod(self, machine, hello):
        old_leader = leader(machine)
        ready_since = condition(machine.get("node/vknode"))["lastTransitionTime"]
        run = run_of(machine, "hello")

        machine.kubectl("--namespace=vknode", "delete", "pod", old_leader["metadata"]["name"])
        wait_for_successor(machine, old_leader)
        check_kubectl_logs(machine)

        assert condition(machine.get("node/vknode"))["lastTransitionTime"] == ready_since
        assert run_of(machine, "hello") == run
        assert refused_routes(machine) == []


class TestKindRun(AnyAgent):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, machine):
        with agent_on_the_host(machine, documented("make kind-run"), "vknode-host") as name:
            yield name

    def test_it_installs_no_development_tools(self, machine, node):
        checkout = machine.lab.outside(CHECKOUT)
        assert [path.relative_to(checkout) for path in checkout.rglob("bin/pytest")] == []
        assert (checkout / "build/run/bin/vknode").exists()


class TestKindRunAtAnAddressOffKindsNetwork(AnyAgent):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, machine):
        command = f"make kind-run ARGS='--node-ip={OFF_LINK_ADDRESS} --node-name=laptop'"
        with agent_on_the_host(machine, command, "laptop") as name:
            yield name

    def test_the_node_has_that_address(self, machine, node):
        assert list(addresses(machine.get("node", node)).values()) == [OFF_LINK_ADDRESS]


class TestKindDeploy(ElectedAgents):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, machine):
        machine.sh(documented("make kind-deploy"))
        yield "vknode"
        machine.sh_on_kind("kubectl delete --kustomize=deploy/kind")
        remove_node(machine, "vknode")


class TestChart(ElectedAgents):
    @pytest.fixture(scope="class")
    @classmethod
    def node(cls, machine):
        machine.sh(documented("helm install"))
        wait_for_node(machine, "vknode")
        yield "vknode"
        uninstall_chart(machine)
