"""A namespace, and short ways to make and watch what is in it."""

from tests.support.api import condition
from tests.support.waiting import until

TOLERATION = {"key": "virtual-kubelet.io/provider", "operator": "Exists"}
_GROUPS = {"deployments": "apps", "statefulsets": "apps", "daemonsets": "apps", "jobs": "batch"}


def container(name="main", **fields):
    return {"name": name, "image": "example.invalid/app:1", **fields}


def status_of(pod, name=None):
    """Of the named container, or the first."""
    status = (pod or {}).get("status", {})
    statuses = status.get("containerStatuses", []) + status.get("initContainerStatuses", [])
    return next((status for status in statuses if name in (None, status["name"])), {})


def waiting(pod, name=None):
    return status_of(pod, name).get("state", {}).get("waiting", {})


def terminated(pod, name=None):
    return status_of(pod, name).get("state", {}).get("terminated", {})


class Space:
    def __init__(self, api, name):
        self.api, self.name, self._workloads = api, name, []
        api.create("/api/v1/namespaces", {"metadata": {"name": name}})
        until(lambda: self.get("serviceaccounts", "default"), "the default ServiceAccount")

    def path(self, kind, name=""):
        root = f"/apis/{_GROUPS[kind]}/v1" if kind in _GROUPS else "/api/v1"
        return f"{root}/namespaces/{self.name}/{kind}/{name}".rstrip("/")

    def get(self, kind, name):
        return self.api.get(self.path(kind, name))

    def create(self, kind, name, metadata=None, **body):
        return self.api.create(
            self.path(kind), {"metadata": {"name": name, **(metadata or {})}, **body}
        )

    def run(self, name="p", metadata=None, **spec):
        """A pod that is already bound."""
        placement = {"nodeName": self.name, "tolerations": [TOLERATION]}
        spec = {**placement, "containers": [container()], **spec}
        return self.create("pods", name, metadata, spec=spec)

    def workload(self, kind, name, pod=None, annotations=None, **spec):
        """A workload whose pods go through the scheduler."""
        placement = {
            "nodeSelector": {"kubernetes.io/hostname": self.name},
            "tolerations": [TOLERATION],
        }
        spec["template"] = {
            "metadata": {"labels": {"app": name}, "annotations": annotations},
            "spec": {"containers": [container()], **placement, **(pod or {})},
        }
        if kind != "jobs":
            spec["selector"] = {"matchLabels": {"app": name}}
        self._workloads.append(self.path(kind, name))
        return self.create(kind, name, spec=spec)

    def pod(self, name="p"):
        return self.get("pods", name)

    def pods(self):
        return self.api.get(self.path("pods"))["items"]

    def delete(self, name="p", grace=None):
        return self.api.delete(self.path("pods", name), grace)

    def wait(self, check, what, name="p", timeout=30):
        """The pod, once `check` holds for it."""
        try:
            return until(lambda: (pod := self.pod(name)) and check(pod) and pod, what, timeout)
        except AssertionError as error:
            error.add_note(f"its status: {(self.pod(name) or {}).get('status')}")
            raise

    def wait_ready(self, name="p", timeout=30):
        return self.wait(lambda pod: condition(pod).get("status") == "True", "Ready", name, timeout)

    def wait_phase(self, phase, name="p", timeout=30):
        return self.wait(lambda pod: pod["status"]["phase"] == phase, phase, name, timeout)

    def wait_reason(self, reason, name="p"):
        return self.wait(lambda pod: waiting(pod).get("reason") == reason, reason, name)

    def wait_gone(self, name="p", timeout=30):
        until(lambda: not self.pod(name), f"pod {name} to be gone", timeout)

    def events(self, reason):
        return self.api.get(f"{self.path('events')}?fieldSelector=reason={reason}")["items"]

    def clear(self):
        for path in self._workloads:
            self.api.request("DELETE", path, {"propagationPolicy": "Background"})
        self.api.delete(self.path("pods"), grace=0)


NEVER = {"restartPolicy": "Never"}
