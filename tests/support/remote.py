"""A second control plane for the cluster provider, and a test's own view of it."""

import base64
import json
import ssl
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.api import Api
from tests.support.space import container
from tests.support.waiting import until
from vknode.providers.cluster import ClusterProvider
from vknode.system import pki
from vknode.testing import ControlPlane

IDLE = "trap 'exit 0' TERM; sleep 600 & wait"
_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


def sh(script, **fields):
    return [container(command=["sh", "-c", script], **fields)]


def rule(verbs, resources, group=""):
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


REQUIRED = [
    rule("get list watch create update patch delete", "pods configmaps secrets"),
    rule("get create", "namespaces pods/log pods/exec pods/attach"),
    rule("list watch", "nodes"),
    rule("get", "services"),
]


class RemotePlane(ControlPlane):
    def __init__(self, bin_dir, closed_gates):
        super().__init__(bin_dir=bin_dir)
        self.closed_gates = closed_gates

    def _run(self, program, **flags):
        if program == "kube-apiserver" and self.closed_gates:
            flags["feature_gates"] = ",".join(f"{gate}=false" for gate in self.closed_gates)
        super()._run(program, **flags)

    def start_api_server(self):
        super().start_api_server()
        self.api = Api(self.kubeconfig)


class Burst:
    """An agent that sends its pods to the remote, with only the required permissions there."""

    def __init__(self, remote, start_agent, name):
        self._remote, self._start_agent, self._name = remote, start_agent, name
        self._kubeconfig = remote.kubeconfig_for(name)
        self.namespace = f"/api/v1/namespaces/{name}-{name}"
        self.agent = None
        self.grant(*REQUIRED)

    def grant(self, *rules):
        """Returns once the authorizer knows."""
        api, last = self._remote.api, rules[-1]
        resource, _, subresource = last["resources"][0].partition("/")
        api.grant(self._name, list(rules), f"{self._name}-{uuid.uuid4()}")
        asked = {"resource": resource, "subresource": subresource, "verb": last["verbs"][0]}
        spec = {"user": self._name, "resourceAttributes": asked | {"group": last["apiGroups"][0]}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: api.create(reviews, {"spec": spec})["status"]["allowed"], "the permission")

    def start(self, settings=(), **config):
        quick = dict.fromkeys(("full_resync_period", "ping_interval"), "500ms")
        config["kubeconfig"] = self._kubeconfig
        self.agent = self._start_agent(
            ClusterProvider, provider_config=config, **quick, **dict(settings)
        )

    def objects(self, kind):
        """Those in the remote namespace, by name."""
        found = self._remote.api.get(f"{self.namespace}/{kind}")["items"]
        named = {obj["metadata"]["name"]: obj for obj in found}
        return {name: obj for name, obj in named.items() if name != "kube-root-ca.crt"}

    def pod(self):
        (pod,) = self.objects("pods").values()
        return pod

    def pod_path(self):
        return f"{self.namespace}/pods/{self.pod()['metadata']['name']}"

    def wait_phase(self, phase):
        until(lambda: self.pod()["status"]["phase"] == phase, f"the remote pod to be {phase}")

    @contextmanager
    def admission(self, *patch):
        """The remote applies this JSON patch to each new pod in the test's namespace."""
        api, pair = self._remote.api, pki.issue("webhook", addresses=["127.0.0.1"])
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with pki.as_file(pair.certificate_pem) as certificate, pki.as_file(pair.key_pem) as key:
            tls.load_cert_chain(certificate, key)
        with ThreadingHTTPServer(("127.0.0.1", 0), _Webhook) as server:
            server.socket, server.patch = tls.wrap_socket(server.socket, server_side=True), patch
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            webhook = {
                "name": "mesh.example.com",
                "clientConfig": {
                    "url": f"https://127.0.0.1:{server.server_port}",
                    "caBundle": base64.b64encode(pair.certificate_pem).decode(),
                },
                "objectSelector": {
                    "matchExpressions": [{"key": "vknode/owner", "operator": "Exists"}]
                },
                "rules": [
                    {"apiGroups": [""], "apiVersions": ["v1"]}
                    | {"operations": ["CREATE"], "resources": ["pods"]}
                ],
                "sideEffects": "None",
                "admissionReviewVersions": ["v1"],
            }
            api.create(_WEBHOOKS, {"metadata": {"name": self._name}, "webhooks": [webhook]})
            try:
                until(self._is_mutating, "the webhook to be called")
                yield
            finally:
                api.delete(f"{_WEBHOOKS}/{self._name}")
                until(lambda: not self._is_mutating(), "the webhook to be dropped")
                server.shutdown()

    def _is_mutating(self):
        probe = {
            "metadata": {"name": "probe", "labels": {"vknode/owner": "probe"}},
            "spec": {"containers": [container()]},
        }
        answer = self._remote.api.create("/api/v1/namespaces/default/pods?dryRun=All", probe)
        return "mutated" in answer["metadata"]["labels"]


class _Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        mark = [{"op": "add", "path": "/metadata/labels/mutated", "value": ""}]
        patch = mark if request["name"] == "probe" else self.server.patch
        review["response"] = {
            "uid": request["uid"],
            "allowed": True,
            "patchType": "JSONPatch",
            "patch": base64.b64encode(json.dumps(patch).encode()).decode(),
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())

    def log_message(self, *_):
        pass
