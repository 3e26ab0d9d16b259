"""Pods that name the node but do not fit it, and the Node's own resources."""

from tests.kubelet.lab import layout
from tests.kubelet.manifests import await_file, idle, resource, sh
from tests.kubelet.points import event, failed, idling, ready, succeeded, waiting
from tests.kubelet.scenario import OUTCOME, Stage, one_pod, scenario

NODE_PATH = f"/api/v1/nodes/{layout.NODE}"
REFUSED = waiting("Refused")
SEAT = "example.com/seat"


def requesting(name="main", **requests):
    return sh("echo ran", name, resources={"requests": requests})


def affinity(operator, *values):
    term = {
        "matchExpressions": [{"key": "kubernetes.io/os", "operator": operator, "values": values}]
    }
    required = {"nodeSelectorTerms": [term]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}


def allocatable(trial):
    return trial.api.node(layout.NODE)["status"]["allocatable"]


def most_of_the_cpu(trial):
    return f"{int(allocatable(trial)['cpu']) * 600}m"


def set_seats(trial, count):
    trial.api.patch(f"{NODE_PATH}/status", {"status": {"capacity": {SEAT: count}}})
    trial.until(
        lambda: allocatable(trial).get(SEAT) == count, f"{count} seats to be allocatable", 30
    )


for name, quantity in {"cpu": "1000", "memory": "100Ti", "ephemeral-storage": "100Pi"}.items():
    one_pod(
        f"too_much_{name.replace('-', '_')}_is_refused",
        requesting(**{name: quantity}),
        until=failed,
        shows=f"reason: OutOf{name}",
    )
one_pod(
    "an_init_containers_request_counts",
    sh("true"),
    initContainers=[requesting("first", cpu="1000")],
    until=failed,
    shows="reason: OutOfcpu",
)
one_pod(
    "the_pods_own_request_counts",
    sh("true"),
    resources={"requests": {"memory": "100Ti"}},
    until=failed,
    shows="reason: OutOfmemory",
)
one_pod(
    "a_device_that_the_node_lacks",
    sh("echo ran", resources={"limits": {"example.com/gpu": "1"}}),
    until=succeeded | REFUSED,
    shows="main.log: ran",
    focus=OUTCOME,
)
one_pod(
    "a_selector_that_does_not_match_is_refused",
    sh("true"),
    nodeSelector={"disk": "ssd"},
    until=failed,
    shows="reason: NodeAffinity",
)
one_pod(
    "an_affinity_that_does_not_match_is_refused",
    sh("true"),
    affinity=affinity("NotIn", "linux"),
    until=failed,
    shows="reason: NodeAffinity",
)
one_pod(
    "a_matching_selector_affinity_and_os_are_admitted",
    sh("echo ran"),
    nodeSelector={"kubernetes.io/hostname": layout.NODE},
    affinity=affinity("In", "linux"),
    os={"name": "linux"},
    shows="main.log: ran",
)
one_pod(
    "another_os_is_refused",
    sh("true"),
    os={"name": "windows"},
    until=failed,
    shows="reason: PodOSNotSupported",
)
one_pod(
    "an_unknown_runtime_handler_holds_the_pod",
    sh("true"),
    given=[resource("RuntimeClass", "NAMESPACE", handler="absent")],
    runtimeClassName="NAMESPACE",
    until=event("FailedCreatePodSandBox") | REFUSED,
    shows="main.state: waiting ContainerCreating",
    focus=OUTCOME,
)


@scenario("second/reason: NodePorts", "udp/phase: Succeeded")
def a_host_port_is_given_once(trial):
    def ports(protocol):
        return [{"containerPort": 8301, "hostPort": 8301, "protocol": protocol}]

    trial.run(idle(ports=ports("TCP")))
    trial.wait(ready)
    trial.run(sh("true", ports=ports("TCP")), name="second")
    trial.run(sh("true", ports=ports("UDP")), name="udp")
    trial.observe(failed, "second")
    trial.observe(succeeded, "udp")


@scenario("'cpu', 'ephemeral-storage', 'memory', 'pods'")
def the_node_reports_its_resources(trial):
    status = trial.api.node(layout.NODE)["status"]
    for name in ("capacity", "allocatable"):
        trial.note(name, sorted(key for key, value in status[name].items() if value != "0"))
    trial.note("cpu", status["capacity"]["cpu"])
    trial.note("memory", status["capacity"]["memory"])


@scenario("second/reason: OutOfcpu", "third/phase: Succeeded", stage=Stage.ALONE)
def running_pods_use_up_the_cpu(trial):
    cpu = most_of_the_cpu(trial)
    trial.run(sh(await_file("go"), resources={"requests": {"cpu": cpu}}))
    trial.wait(ready)
    trial.run(requesting(cpu=cpu), name="second")
    trial.observe(failed, "second")
    trial.touch("go")
    trial.wait(succeeded)
    trial.run(requesting(cpu=cpu), name="third")
    trial.observe(succeeded, "third")


@scenario("allocatable: 4 2 None", stage=Stage.ALONE)
def an_extended_resource_reaches_allocatable(trial):
    seen = []
    for count in ("4", "2", None):
        set_seats(trial, count)
        seen.append(str(allocatable(trial).get(SEAT)))
    trial.note("allocatable", " ".join(seen))


@scenario(f"second/reason: OutOf{SEAT}", "pod/phase: Running", stage=Stage.ALONE)
def an_extended_resource_is_counted(trial):
    set_seats(trial, "1")
    seat = {"limits": {SEAT: "1"}}
    trial.run(idle(resources=seat))
    trial.observe(ready & idling | REFUSED)
    trial.run(sh("true", resources=seat), name="second")
    trial.observe(failed | REFUSED, "second")


@scenario(
    "third/reason: OutOfpods",
    "pod/main.restartCount: 0",
    stage=Stage.ALONE,
    # The controller manager writes this Event if it taints the node during the restart.
    racy=("*/event.TaintManagerEviction",),
)
def a_restarted_node_keeps_its_pods_and_counts_them(trial):
    trial.run(idle())
    trial.wait(ready & idling)
    trial.node.restart(max_pods=2)
    try:
        trial.run(sh("true"), name="finished")
        trial.wait(succeeded, "finished")
        trial.run(idle(), name="second")
        trial.wait(ready, "second")
        trial.run(sh("true"), name="third")
        trial.observe(failed, "third")
        trial.observe(ready & idling)
    finally:
        trial.node.restart()
