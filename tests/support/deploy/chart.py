"""The chart, through real helm."""

import json
import os
import subprocess
import tempfile

import yaml

from tests.support.agents import ROOT
from tests.support.deploy.cluster import DEPLOY
from tests.support.tools import tool_dir

CHART = ROOT / "deploy/chart"


class HelmFailed(Exception):
    pass


def helm_program():
    return tool_dir("kubernetes-helm") / "helm"


def helm(*arguments, values=None):
    command = [helm_program(), *arguments, *(["--values=-"] if values else [])]
    with tempfile.TemporaryDirectory() as home:
        homes = {f"HELM_{kind}_HOME": home for kind in ("CACHE", "CONFIG", "DATA")}
        done = subprocess.run(
            command,
            input=json.dumps(values),
            env=os.environ | homes | {"KUBECACHEDIR": home},
            capture_output=True,
            text=True,
            timeout=330,
        )
    if done.returncode:
        raise HelmFailed(done.stderr)
    return done.stdout


def rendered(release="vknode", namespace="vknode", **values):
    text = helm("template", release, CHART, f"--namespace={namespace}", values=values)
    return list(filter(None, yaml.safe_load_all(text)))


def only(kind, objects):
    (found,) = (item for item in objects if item["kind"] == kind)
    return found


def pod_template(objects):
    (workload,) = (item for item in objects if item["kind"] in ("Deployment", "StatefulSet"))
    return workload["spec"]["template"]


def permissions(objects):
    return {
        (role["metadata"].get("namespace"), group, resource, verb)
        for role in objects
        for rule in role.get("rules", ())
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
