"""One run of one scenario on one node, in a namespace of its own."""

import hashlib
import json
import subprocess
import sys
import time

from tests.kubelet.lab import layout
from tests.kubelet.manifests import HOST_SHARED, mount, volume
from tests.kubelet.observation import Snapshot, applicable, normalise, without
from tests.support.space import Space

FINALIZER = {"finalizers": ["example.com/keep"]}
"""Metadata with which the last status of a deleted pod can be observed."""

_DEADLINE = 90
_POLL = 0.25
_STEADY_FOR = 1.5
"""Status, Events and logs travel separately, so an observation must stay the same for this long."""
_CATCH_UP = 10
"""How long after its stable point an observation may take to become what is expected."""
_CLUSTER_KINDS = {
    "ClusterTrustBundle": "/apis/certificates.k8s.io/v1beta1/clustertrustbundles",
    "PersistentVolume": "/api/v1/persistentvolumes",
    "RuntimeClass": "/apis/node.k8s.io/v1/runtimeclasses",
}


def _told_what_to_do(spec):
    """Return the annotations by which simulated containers idle or succeed, as their scripts do."""

    def idles(container):
        return "sleep 3600" in container["command"][-1]

    plain_inits = [entry for entry in spec["initContainers"] if "restartPolicy" not in entry]
    idling_inits = [entry["name"] for entry in plain_inits if idles(entry)]
    tasks = [entry["name"] for entry in spec["containers"] if not idles(entry)]
    if not idling_inits and not tasks:
        return {}
    names = ",".join(idling_inits or tasks)
    return {"mock.vknode/containers": names, "mock.vknode/run-for": "1h" if idling_inits else "1s"}


class Trial:
    def __init__(self, cluster, node, kind, scenario, expected=None):
        self.cluster, self.api, self.node = cluster, cluster.api, node
        self.observation = {}
        self._kind, self._scenario, self._expected = kind, scenario, expected
        # Short enough to be part of a host name.
        prefix = scenario.name[:18].replace("_", "-")
        self.namespace = f"{prefix}-{hashlib.sha256(scenario.id.encode()).hexdigest()[:4]}"
        self.shared = layout.HOST_PATHS / self.namespace
        self._written = {}

    def open(self):
        self.shared.mkdir(parents=True)
        self.shared.chmod(0o777)
        self.space = Space(self.api, self.namespace)

    def close(self):
        """Delete the pods that still use the node, and wait until it has let go of them."""

        def active():
            phases = {name: self._snapshot(name).status.get("phase") for name in self._written}
            return [name for name, phase in phases.items() if phase in ("Pending", "Running")]

        for name in active():
            self.delete(name, grace=1)
        self.until(lambda: not active(), "the scenario's pods to be deleted")

    def create(self, *objects):
        for body in map(self._in_namespace, objects):
            path = _CLUSTER_KINDS.get(body["kind"]) or self.space.path(f"{body['kind'].lower()}s")
            self._remember(self.api.create(path, body))

    def run(self, *containers, name="pod", metadata=None, **spec):
        """Create a pod. By default it is bound to the node, never restarts and has no token."""

        def sharing(containers):
            return [
                {**entry, "volumeMounts": [mount("shared"), *entry.get("volumeMounts", ())]}
                for entry in containers
            ]

        spec = {
            "nodeName": layout.NODE,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            **spec,
            "initContainers": sharing(spec.get("initContainers", ())),
            "containers": sharing(containers),
            "volumes": [volume("shared", hostPath={"path": HOST_SHARED}), *spec.get("volumes", ())],
        }
        metadata = {"name": name, **(metadata or {})}
        if self._kind == "mock":
            metadata["annotations"] = metadata.get("annotations", {}) | _told_what_to_do(spec)
        self.create({"kind": "Pod", "metadata": metadata, "spec": spec})

    def patch(self, body, name="pod", kind="pods", subresource=""):
        path = f"{self.space.path(kind, name)}/{subresource}".rstrip("/")
        self._remember(self.api.patch(path, self._in_namespace(body)))

    def delete(self, name="pod", grace=None):
        self._remember(self.space.delete(name, grace))

    def touch(self, name):
        """Make a file in `/shared`."""
        (self.shared / name).touch()

    def kubectl_command(self, *arguments):
        kubeconfig = self.cluster.control_plane.kubeconfig
        return ["kubectl", f"--kubeconfig={kubeconfig}", f"-n={self.namespace}", *arguments]

    def kubectl(self, *arguments, stdin=""):
        """Its exit code and standard output, as one text."""
        command = self.kubectl_command(*arguments)
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=_DEADLINE
        )
        return f"{done.stdout}exit {done.returncode}"

    def note(self, name, value):
        """Add a fact of the scenario's own to the observation."""
        self.observation[f"note/{name}"] = normalise(value, self.namespace)

    def until(self, condition, what, timeout=_DEADLINE):
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            assert time.monotonic() < deadline, f"waited {timeout}s for {what}"
            time.sleep(_POLL)
        return result

    def wait(self, point, name="pod"):
        """Return a snapshot in which the point is reached. If none comes, observe and fail."""
        deadline = time.monotonic() + _DEADLINE
        while not point.reached(seen := self._snapshot(name)):
            if seen.status.get("phase") in ("Succeeded", "Failed"):
                deadline = min(deadline, time.monotonic() + 2 * _CATCH_UP)
            if time.monotonic() > deadline:
                self.observation |= self._facts(seen, name)
                message = seen.status.get("message", "")
                raise AssertionError(f"{name} never reached: {point.description}. {message}")
            time.sleep(_POLL)
        return seen

    def observe(self, point, name="pod", label=None):
        """Wait for the point, and record the pod's facts under `label` once they are steady."""
        label = label or name
        facts, began = self._facts(self.wait(point, name), label), time.monotonic()
        while True:
            time.sleep(_STEADY_FOR)
            self.node.flush_events()
            earlier, facts = facts, self._facts(self.wait(point, name), label)
            waited = time.monotonic() - began
            if facts == earlier and (self._is_complete(facts, label) or waited > _CATCH_UP):
                break
            assert waited < _DEADLINE, f"{name} keeps changing after {point.description}"
        self.observation |= facts

    def _is_complete(self, facts, label):
        if self._expected is not None:
            return facts == {k: v for k, v in self._expected.items() if k.startswith(f"{label}/")}
        # A kubelet may report a finished pod before it has stopped the sandbox.
        finished = facts.get(f"{label}/phase") in ("Succeeded", "Failed")
        return not (
            finished and facts.get(f"{label}/condition.PodReadyToStartContainers") == "True"
        )

    def _snapshot(self, name):
        """It is never older than the scenario's own last change of the pod."""
        pods = self.cluster.pods.of_pod(self.namespace, name)
        written = self._written.get(name, 0)
        if not pods or int(pods[0]["metadata"]["resourceVersion"]) < written:
            pods = [self.space.pod(name) or {}]
        return Snapshot(
            self.cluster, self.namespace, name, pods[0], is_simulated=self._kind == "mock"
        )

    def _remember(self, written):
        if written and written["kind"] == "Pod":
            metadata = written["metadata"]
            # A deletion's answer has no version if the node has finished that deletion meanwhile.
            self._written[metadata["name"]] = int(metadata.get("resourceVersion", sys.maxsize))

    def _facts(self, seen, label):
        facts = {f"{label}/{k}": normalise(v, self.namespace) for k, v in seen.facts().items()}
        facts = without(applicable(facts, self._kind), self._scenario.racy)
        return {
            key: facts[key] for key in facts.keys() - without(facts, self._scenario.focus).keys()
        }

    def _in_namespace(self, body):
        return json.loads(json.dumps(body).replace("NAMESPACE", self.namespace))
