"""The objects by which the API server calls a Service, and a pod with `dev_server.py` behind it."""

import base64
import json
import sys
from pathlib import Path

from tests.support.waiting import until
from vknode.system import pki

PROGRAM = [sys.executable, str(Path(__file__).with_name("dev_server.py"))]
SERVICE = {"namespace": "default", "name": "server"}
_PAIR = pki.issue("server", hosts=["server.default.svc"])
CA_BUNDLE = base64.b64encode(_PAIR.certificate_pem).decode()
_CLIENT_CONFIG = {"service": SERVICE, "caBundle": CA_BUNDLE}


def _object(api_version, kind, name, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **fields}


def service(name="server", **spec):
    usual = {"selector": {"app": "server"}, "ports": [{"port": 443, "targetPort": "https"}]}
    return _object("v1", "Service", name, spec=usual | spec)


def pod(name, image, port=8443, host="127.0.0.1"):
    variables = {"KEY": _PAIR.key_pem.decode(), "CERTIFICATE": _PAIR.certificate_pem.decode()}
    container = {
        "name": "main",
        "image": image,
        "command": PROGRAM,
        "args": [host, str(port)],
        "env": [{"name": key, "value": value} for key, value in variables.items()],
        "ports": [{"name": "https", "containerPort": port}],
        "readinessProbe": {"tcpSocket": {"port": "https"}, "periodSeconds": 1},
    }
    metadata = {"name": name, "labels": {"app": "server"}}
    return _object("v1", "Pod", name, spec={"containers": [container]}) | {"metadata": metadata}


def webhook(name="guard", kind="Validating", client_config=_CLIENT_CONFIG):
    """A webhook for the ConfigMaps that have the label `guard=NAME`."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    entry = {
        "name": "guard.example.com",
        "clientConfig": client_config,
        "rules": [rule | {"resources": ["configmaps"]}],
        "objectSelector": {"matchLabels": {"guard": name}},
        "matchConditions": [{"name": "own", "expression": "true"}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    version = "admissionregistration.k8s.io/v1"
    return _object(version, f"{kind}WebhookConfiguration", name, webhooks=[entry])


def guarded(name="guard"):
    metadata = {"generateName": "guarded-", "labels": {"guard": name}}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def api_service():
    spec = {"group": "toys.example.com", "version": "v1", **_CLIENT_CONFIG}
    spec |= {"groupPriorityMinimum": 100, "versionPriority": 100}
    return _object("apiregistration.k8s.io/v1", "APIService", "v1.toys.example.com", spec=spec)


def converted_kind():
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    conversion = {"clientConfig": _CLIENT_CONFIG, "conversionReviewVersions": ["v1"]}
    spec = {
        "group": "example.com",
        "scope": "Cluster",
        "names": {"kind": "Shape", "plural": "shapes"},
        "versions": [
            {"name": name, "served": True, "storage": name == "v1", "schema": schema}
            for name in ("v1", "v2")
        ],
        "conversion": {"strategy": "Webhook", "webhook": conversion},
    }
    version = "apiextensions.k8s.io/v1"
    return _object(version, "CustomResourceDefinition", "shapes.example.com", spec=spec)


def as_list(*objects):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})


def outcome(kubectl, *arguments, stdin=""):
    """Return what kubectl prints, whether it succeeds or fails."""
    try:
        return kubectl(*arguments, stdin=stdin)
    except RuntimeError as error:
        return str(error)


def try_guarded(kubectl, name="guard"):
    return outcome(kubectl, "create", "-f-", stdin=as_list(guarded(name)))


def convert_a_shape(kubectl):
    kubectl("apply", "-f-", stdin=as_list(converted_kind()))
    kubectl("wait", "crd/shapes.example.com", "--for=condition=Established")
    shape = json.dumps(_object("example.com/v1", "Shape", "round"))
    outcome(kubectl, "create", "--raw=/apis/example.com/v1/shapes", "-f-", stdin=shape)
    return outcome(kubectl, "get", "--raw=/apis/example.com/v2/shapes/round")


def check_the_api_server_reaches(kubectl, pod_name, port):
    """Check each way in which the API server calls a Service, which has this one ready pod."""
    kubectl("apply", "-f-", stdin=as_list(webhook(), api_service()))
    until(lambda: "the real server says no" in try_guarded(kubectl), "the webhook's refusal")
    assert json.loads(convert_a_shape(kubectl))["converted"]
    toys = "--raw=/apis/toys.example.com/v1/toys"
    until(lambda: "ball" in outcome(kubectl, "get", toys), "the aggregated API")
    for target in ("services/https:server:443", f"pods/https:{pod_name}:{port}"):
        path = f"/api/v1/namespaces/default/{target}/proxy/hello"
        assert "from" in json.loads(kubectl("get", f"--raw={path}"))
