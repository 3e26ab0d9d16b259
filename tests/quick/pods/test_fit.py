"""Whether a pod matches its node and fits on it."""

import pytest

from tests.support.space import container
from vknode.pods.fit import Footprint, misfits

TAINT = {"key": "k", "value": "v", "effect": "NoExecute"}


def asks(name="main", **requests):
    return container(name, resources={"requests": requests})


def port(number, **fields):
    return {"containers": [container(ports=[{"hostPort": number, "protocol": "TCP", **fields}])]}


def affinity(*terms):
    required = {"nodeSelectorTerms": list(terms)}
    return {
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}
    }


def term(key, operator, *values, kind="matchExpressions"):
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


def pod(spec):
    return {"metadata": {}, "spec": {"containers": [container()], **spec}}


def first_reason(spec, others=(), taints=()):
    node = {
        "metadata": {"name": "n", "labels": {"disk": "hdd", "cores": "8"}},
        "spec": {"taints": taints},
        "status": {"allocatable": {"cpu": "1", "memory": "1Gi", "pods": "3", "a.b/seat": "1"}},
    }
    footprints = [Footprint.of(pod(other)) for other in others]
    return next(misfits(pod(spec), node, footprints), [None])[0]


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"containers": [asks(cpu="400m", memory="1Gi")]}, None),
        ({"containers": [asks(cpu="401m")]}, "OutOfcpu"),
        ({"containers": [asks(memory="1025Mi")]}, "OutOfmemory"),
        ({"containers": [asks(**{"a.b/seat": "2"})]}, "OutOfa.b/seat"),
        ({"containers": [asks(**{"ephemeral-storage": "1Pi"})]}, None),
        ({"initContainers": [asks("i", cpu="400m")], "containers": [asks(cpu="400m")]}, None),
        ({"resources": {"requests": {"cpu": "500m"}}}, "OutOfcpu"),
        ({"overhead": {"cpu": "1m"}, "containers": [asks(cpu="400m")]}, "OutOfcpu"),
        (port(80), "NodePorts"),
        (port(80, hostIP="127.0.0.1"), "NodePorts"),
        (port(80, hostIP="127.0.0.2"), None),
        (port(80, protocol="UDP"), None),
        ({"os": {"name": "windows"}}, "PodOSNotSupported"),
        (
            {"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}},
            "SysctlForbidden",
        ),
        ({"nodeSelector": {"disk": "ssd"}}, "NodeAffinity"),
        (affinity(term("disk", "In", "ssd"), term("cores", "Gt", "7")), None),
        (affinity(term("cores", "Lt", "8"), term("disk", "Gt", "1"), {}), "NodeAffinity"),
        (affinity(term("gpu", "NotIn", "a")), None),
        (affinity(term("disk", "DoesNotExist"), term("gpu", "Exists")), "NodeAffinity"),
        (affinity(term("metadata.name", "In", "n", kind="matchFields")), None),
    ],
)
def test_a_pod_is_judged_against_the_node_and_the_other_pods(spec, reason):
    others = [{"containers": [asks(cpu="600m")]}, port(80, hostIP="127.0.0.1")]
    assert first_reason(spec, others) == reason


@pytest.mark.parametrize(
    ("toleration", "reason"),
    [
        ({"operator": "Exists"}, None),
        ({"key": "k", "value": "v"}, None),
        ({"key": "k", "value": "other"}, "TaintToleration"),
        ({"key": "k", "operator": "Exists", "effect": "NoSchedule"}, "TaintToleration"),
    ],
)
def test_only_a_taint_that_evicts_must_be_tolerated(toleration, reason):
    taints = [TAINT, {"key": "other", "effect": "NoSchedule"}]
    assert first_reason({"tolerations": [toleration]}, taints=taints) == reason
