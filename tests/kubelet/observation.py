"""What a user sees of a pod, as a flat mapping from the name of a fact to its value as text."""

import re
from fnmatch import fnmatchcase
from functools import cached_property

from tests.kubelet.lab import layout

_STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
_EVENTS_PER_CONTAINER = ("Pulling", "Pulled", "Created", "Started", "Killing")
_VKNODE_CONDITIONS = ("vknode/Run",)
_IMAGE_FACTS = ("*.image", "*.imageID", "*/event.Pulling.*", "*/event.Pulled.*")
_JOB_FACTS = ("*/event.Queued", "*/event.Submitted", "*/event.Killing.pod", "*.containerID")
_LEFT_OUT = {
    "mock": (*_IMAGE_FACTS, "*.log", "*/journal"),
    "process": _IMAGE_FACTS,
    "slurm": (*_IMAGE_FACTS, *_JOB_FACTS),
}
_POD_ADDRESS = re.compile(r"\b10\.88\.\d+\.\d+\b")
_UID = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b")


class Snapshot:
    """A pod at one moment, or {} if it is gone. Its logs are read when they are needed."""

    def __init__(self, cluster, namespace, name, pod, *, is_simulated=False):
        self.is_simulated = is_simulated
        self._cluster, self._path = cluster, f"/api/v1/namespaces/{namespace}/pods/{name}"
        self._journal = layout.HOST_PATHS / namespace / "journal"
        self.pod, self.events = pod, cluster.events.of_pod(namespace, name)
        self.metadata, self.status = self.pod.get("metadata", {}), self.pod.get("status", {})
        self._logs = {}
        self._containers = {
            status["name"]: status for key in _STATUS_LISTS for status in self.status.get(key, ())
        }

    def container(self, name):
        return self._containers.get(name, {})

    @cached_property
    def journal(self):
        return self._journal.read_text() if self._journal.exists() else ""

    def log(self, container):
        """None if there is none to be had."""
        state = self.container(container).get("state", {})
        if not state.keys() & {"running", "terminated"}:
            return None
        if container not in self._logs:
            path = f"{self._path}/log?container={container}"
            self._logs[container] = self._cluster.read_text(path)
        return self._logs[container]

    def facts(self):
        facts = {**self._pod_facts(), **self._event_facts(), "journal": self.journal}
        for name, status in self._containers.items():
            facts |= {f"{name}.{key}": value for key, value in _container_facts(status).items()}
            # A kubelet removes the containers of a deleted pod at a moment of its own choosing.
            if "deletionTimestamp" not in self.metadata:
                facts[f"{name}.log"] = self.log(name)
        return {key: value for key, value in facts.items() if value not in (None, "")}

    def _pod_facts(self):
        if not self.pod:
            return {"exists": False}
        status = self.status
        facts = {
            "phase": status.get("phase"),
            "reason": status.get("reason"),
            "qosClass": status.get("qosClass"),
            "hostIP": status.get("hostIP"),
            "startTime": _is_set(status.get("startTime")),
            "observedGeneration": status.get("observedGeneration"),
        }
        # Whether a finished pod keeps its address depends on when its sandbox was last looked at.
        if status.get("phase") not in ("Succeeded", "Failed"):
            facts["podIP"] = _is_set(status.get("podIP"))
        for entry in status.get("conditions", ()):
            if entry["type"] not in _VKNODE_CONDITIONS:
                facts[f"condition.{entry['type']}"] = _words(entry["status"], entry.get("reason"))
        return facts

    def _event_facts(self):
        facts = {}
        for event in self.events:
            key = f"event.{event['reason']}"
            if event["reason"] in _EVENTS_PER_CONTAINER:
                container = re.search(r"\{(.*)\}", event["involvedObject"].get("fieldPath", ""))
                key += f".{container[1] if container else 'pod'}"
            facts.setdefault(key, set()).add(event["type"])
        return {key: _words(*sorted(types)) for key, types in facts.items()}


def _container_facts(status):
    ended = status["state"].get("terminated", {})
    return {
        "state": _state(status["state"]),
        # A kubelet forgets it when it removes the earlier container, soon after the later one ends.
        "lastState": None if ended else _state(status.get("lastState", {})),
        # With any other reason, the message is the runtime's and not the workload's.
        "message": ended.get("message") if ended.get("reason") in ("Completed", "Error") else None,
        "ready": status["ready"],
        "started": status.get("started"),
        "restartCount": status["restartCount"],
        "containerID": _is_set(status.get("containerID")),
        "image": status["image"],
        "imageID": status["imageID"],
    }


def _state(state):
    for kind, details in state.items():
        return _words(kind, details.get("reason"), details.get("exitCode"))


def _words(*parts):
    return " ".join(str(part) for part in parts if part is not None)


def _is_set(value):
    return "set" if value else None


def normalise(value, namespace):
    """Text without what cannot be equal in two labs."""
    text = str(value).replace(namespace, "NAMESPACE").replace("\r\n", "\n").rstrip("\n")
    return _UID.sub("UID", _POD_ADDRESS.sub("POD_IP", text)).replace(layout.NODE_IP, "NODE_IP")


def without(facts, patterns):
    return {
        key: value
        for key, value in facts.items()
        if not any(fnmatchcase(key, pattern) for pattern in patterns)
    }


def applicable(facts, node):
    """The facts that mean something on this kind of node."""
    return without(facts, _LEFT_OUT.get(node, ()))


def render(facts):
    """One line for each fact, or for each of its lines."""
    return [f"{key}: {line}" for key in sorted(facts) for line in facts[key].split("\n")]
