"""A pod as it should be in the remote cluster, and the copies that it needs there. No I/O."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from vknode import Container, Pod
from vknode.contract.pod import containers_of
from vknode.kube.objects import Object, uid_of
from vknode.providers.cluster.kinds import CONFIG_MAP, SECRET, Data, Kind
from vknode.providers.cluster.mirror import Copy
from vknode.providers.cluster.records import (
    COPIED_FIELDS,
    FINALIZER,
    copied_keys,
    records_for,
    sent_images,
)

_LOCAL_FIELDS = (
    *("nodeName", "nodeSelector", "affinity", "topologySpreadConstraints", "schedulerName"),
    *("priority", "priorityClassName", "preemptionPolicy", "overhead", "schedulingGates"),
    *("serviceAccount", "serviceAccountName", "readinessGates", "activeDeadlineSeconds"),
    *("ephemeralContainers", "subdomain", "tolerations"),
)
# The remote pod's addresses, and the labels and annotations that are copied to it unchanged.
_REMOTE_FIELD_PATH = re.compile(r"status\.(pod|host)IPs?|metadata\.\w+\['(?!vknode/).*'\]")
# Every cluster publishes its own kube-root-ca.crt, so the copy needs another name.
_RENAMED = {"kube-root-ca.crt": "vknode-root-ca.crt"}


def remote_pod(
    pod: Pod, key: str, namespace: str, label: tuple[str, str], variables: Mapping[str, str]
) -> tuple[Object, dict[Copy, Data | None]]:
    """The pod is named `key`, as is the Secret that carries its tokens and downward API files."""
    metadata = pod.manifest["metadata"]
    spec = {k: deepcopy(v) for k, v in pod.manifest["spec"].items() if k not in _LOCAL_FIELDS}
    spec |= {"automountServiceAccountToken": False, "enableServiceLinks": False}
    spec.setdefault("hostname", pod.name.replace(".", "-")[:63].rstrip("-"))
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        container["env"] = _environment(pod.container(container["name"]), variables)

    own: dict[str, bytes] = {}
    for volume in spec.get("volumes", ()):
        if "downwardAPI" in volume:
            volume["projected"] = {"sources": [{"downwardAPI": volume.pop("downwardAPI")}]}
        for source in volume.get("projected", {}).get("sources") or ():
            own |= _project_from_secret(source, pod, volume["name"], key)

    contents = {CONFIG_MAP: pod.config_maps, SECRET: {**pod.secrets, key: own}}
    copies = {}
    for kind, holder, field in _references(spec):
        data = contents[kind].get(holder[field])
        holder[field] = _RENAMED.get(holder[field], holder[field])
        copies[Copy(kind, namespace, holder[field])] = data
    remote = {
        "name": key,
        "namespace": namespace,
        "labels": metadata.get("labels", {}) | dict([label]),
        "annotations": metadata.get("annotations", {}) | records_for(pod.manifest),
        "finalizers": [FINALIZER],
    }
    return {"metadata": remote, "spec": spec}, copies


def patch_for(current: Object, desired: Object) -> Object | None:
    """What the remote has added to the pod or rewritten in its spec is left as it is."""
    metadata, spec, sent = _metadata_patch(current, desired), {}, sent_images(current)
    for field in ("initContainers", "containers"):
        images = (
            (container["name"], container["image"]) for container in desired["spec"].get(field, ())
        )
        if others := [{"name": n, "image": new} for n, new in images if sent.get(n, new) != new]:
            spec[field] = others
    patch = {"metadata": metadata | {"uid": uid_of(current)}, "spec": spec}
    return patch if metadata or spec else None


def copies_used_by(remote: Object) -> set[Copy]:
    namespace = remote["metadata"]["namespace"]
    return {
        Copy(kind, namespace, holder[field]) for kind, holder, field in _references(remote["spec"])
    }


def _metadata_patch(current: Object, desired: Object) -> Object:
    has, wants = current["metadata"], desired["metadata"]
    patch: Object = {}
    for field in COPIED_FIELDS:
        present = has.get(field, {})
        removed = (copied_keys(current, field) & present.keys()) - wants[field].keys()
        if changes := dict(wants[field].items() - present.items()) | dict.fromkeys(removed):
            patch[field] = changes
    missing = [
        name for name in wants.get("finalizers", ()) if name not in has.get("finalizers", ())
    ]
    if missing and "deletionTimestamp" not in has:  # from then on, none may be added
        patch["finalizers"] = missing
    return patch


def _project_from_secret(source: Object, pod: Pod, volume: str, secret: str) -> dict[str, bytes]:
    """Point a projection of a token or of the pod's fields at a Secret, and return its data."""
    if source.keys() & {"configMap", "secret"}:
        return {}
    ((_, projection),) = source.items()
    paths = {item.get("path") for item in projection.get("items", [projection])}
    files = {path: file for path, file in pod.volumes[volume].files.items() if path in paths}
    keys = {path: hashlib.sha256(f"{volume}/{path}".encode()).hexdigest()[:16] for path in files}
    items = [{"key": keys[path], "path": path, "mode": file.mode} for path, file in files.items()]
    source.clear()
    source |= {"secret": {"name": secret, "items": items}} if items else {"downwardAPI": {}}
    return {keys[path]: file.data for path, file in files.items()}


def _environment(container: Container, variables: Mapping[str, str]) -> list[Object]:
    """Fields such as the pod's name are written out, since the remote pod has others."""
    env = [{"name": name, "value": value} for name, value in variables.items()]
    for variable in deepcopy(container.manifest.get("env", ())):
        path = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
        if path and not _REMOTE_FIELD_PATH.fullmatch(path):
            variable = {
                "name": variable["name"],
                "value": container.env[variable["name"]].replace("$", "$$"),
            }
        env.append(variable)
    return env


def _references(spec: Mapping[str, Any]) -> Iterator[tuple[Kind, Object, str]]:
    """Each name of a ConfigMap or a Secret, as the dict that holds it and its key there."""
    places = [
        *spec.get("volumes", ()),
        *({"secretRef": s} for s in spec.get("imagePullSecrets", ())),
    ]
    for volume in spec.get("volumes", ()):
        places += volume.get("projected", {}).get("sources") or ()
    for container in containers_of({"spec": spec}):
        places += container.get("envFrom", ())
        places += (variable.get("valueFrom", {}) for variable in container.get("env", ()))
    for name, holder in (pair for place in places for pair in place.items()):
        if name.startswith(("configMap", "secret")):
            for field in holder.keys() & {"name", "secretName"}:
                yield SECRET if name.startswith("secret") else CONFIG_MAP, holder, field
