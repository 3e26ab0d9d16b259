"""A small blocking client that shares no code with the product."""

import base64
import http.client
import json
import ssl
import tempfile
import threading
import time
from datetime import datetime
from urllib.parse import urlsplit

from tests.support.waiting import until

LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
_MAX_IDLE = 60  # the API server closes a connection that is idle for 90 s


def condition(obj, kind="Ready"):
    conditions = (obj or {}).get("status", {}).get("conditions", [])
    return next((entry for entry in conditions if entry["type"] == kind), {})


def seconds(timestamp):
    return datetime.fromisoformat(timestamp).timestamp()


def tls_of(kubeconfig):
    config = json.loads(kubeconfig.read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(
        cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
    )
    with tempfile.NamedTemporaryFile() as file:
        file.write(b"".join(map(base64.b64decode, user.values())))
        file.flush()
        tls.load_cert_chain(file.name)
    return tls


def port_of(kubeconfig):
    return urlsplit(json.loads(kubeconfig.read_text())["clusters"][0]["cluster"]["server"]).port


def edited(kubeconfig, path, *, user=None, **cluster):
    """A copy of a kubeconfig with another user entry, or with changes to its cluster."""
    config = json.loads(kubeconfig.read_text())
    config["clusters"][0]["cluster"].update(cluster)
    if user is not None:
        config["users"][0]["user"] = user
    path.write_text(json.dumps(config))
    return path


def audit_log(control_plane):
    """One JSON line per request, bar those of the control plane itself."""
    return control_plane.kubeconfig.with_name("audit.log")


def audit(control_plane, user):
    """The requests that `user` has made, oldest first."""
    lines = audit_log(control_plane).read_text().split("\n")[:-1]
    entries = (json.loads(line) for line in lines if f'"username":"{user}"' in line)
    return [entry for entry in entries if entry["user"].get("username") == user]


def writes_of(control_plane, user):
    """The requests of `user` that may have changed something. A review only asks a question."""
    return [
        request
        for request in audit(control_plane, user)
        if request["verb"] not in ("get", "list", "watch")
        and not request["requestURI"].endswith("reviews")
    ]


class Api:
    def __init__(self, kubeconfig):
        self.port, self._tls = port_of(kubeconfig), tls_of(kubeconfig)
        self._local = threading.local()

    def request(self, method, path, body=None, content_type="application/json"):
        """The answer, or None for a 404."""
        if not hasattr(self._local, "server"):
            self._local.server = http.client.HTTPSConnection(
                "127.0.0.1", self.port, context=self._tls, timeout=30
            )
        elif time.monotonic() - self._local.used_at > _MAX_IDLE:
            self._local.server.close()  # the next request connects again
        server, self._local.used_at = self._local.server, time.monotonic()
        try:
            server.request(method, path, body and json.dumps(body), {"Content-Type": content_type})
            response = server.getresponse()
        except OSError:
            server.close()
            raise
        text = response.read()
        if response.status == 404 and method != "POST":
            return None
        assert response.status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def get(self, path):
        return self.request("GET", path)

    def create(self, path, body):
        return self.request("POST", path, body)

    def patch(self, path, body):
        return self.request("PATCH", path, body, "application/strategic-merge-patch+json")

    def delete(self, path, grace=None):
        return self.request(
            "DELETE", path, None if grace is None else {"gracePeriodSeconds": grace}
        )

    def node(self, name):
        return self.get(f"/api/v1/nodes/{name}")

    def lease(self, name):
        return self.get(f"{LEASES}/{name}")

    def set_condition(self, path, kind, status, reason="Outside"):
        conditions = [{"type": kind, "status": status, "reason": reason}]
        return self.patch(f"{path}/status", {"status": {"conditions": conditions}})

    def wait_ready(self, name, status="True", timeout=30):
        def reached():
            node = self.node(name)
            return condition(node).get("status") == status and node

        return until(reached, f"node {name} to have Ready={status}", timeout)

    def renewals(self, name, count, timeout=30):
        """The times of the next `count` renewals."""
        seen = {until(lambda: self.lease(name), "the lease")["spec"]["renewTime"]}

        def enough():
            if lease := self.lease(name):  # it is collected along with a deleted Node
                seen.add(lease["spec"]["renewTime"])
            return len(seen) > count

        until(enough, f"{count} renewals of {name}", timeout)
        return sorted(map(seconds, seen))[1:]

    def events(self, name):
        return self.get(f"/api/v1/events?fieldSelector=involvedObject.name={name}")["items"]

    def grant(self, user, rules, name=None):
        name = name or user.replace(":", "-")
        self.create(f"{RBAC}/clusterroles", {"metadata": {"name": name}, "rules": rules})
        binding = {
            "metadata": {"name": name},
            "roleRef": {"kind": "ClusterRole", "name": name},
            "subjects": [{"kind": "User", "name": user}],
        }
        self.create(f"{RBAC}/clusterrolebindings", binding)
