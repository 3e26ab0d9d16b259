"""An operator that gives each Site a Deployment, and refuses a Site that is too large."""

import contextlib

import kopf
import kubernetes


@kopf.on.startup()
def configure(settings, **_):
    kubernetes.config.load_incluster_config()
    settings.admission.server = kopf.WebhookServer(
        addr="0.0.0.0", port=9443, certfile="/certs/tls.crt", pkeyfile="/certs/tls.key"
    )


@kopf.on.login()
def login(**arguments):
    return kopf.login_via_client(**arguments)


@kopf.on.validate("sites", id="check")
def check(spec, **_):
    if spec["replicas"] > 5:
        raise kopf.AdmissionError("a Site has at most 5 replicas")


@kopf.on.create("sites")
def deploy(name, namespace, spec, **_):
    labels = {"site": name}
    template = {
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "web", "image": "nginx"}]},
    }
    deployment = {
        "metadata": {"name": name},
        "spec": {
            "replicas": spec["replicas"],
            "selector": {"matchLabels": labels},
            "template": template,
        },
    }
    kopf.append_owner_reference(deployment)
    with contextlib.suppress(kubernetes.client.exceptions.ConflictException):  # the other replica
        kubernetes.client.AppsV1Api().create_namespaced_deployment(namespace, deployment)
