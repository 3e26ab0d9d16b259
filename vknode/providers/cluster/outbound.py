"""A pod as it should be in the remote cluster, and the copies that it needs there. No I/O.

The spec is sent much as it is. What means something only in the local cluster is taken out, such
as the pod's placement and its service account. What the remote's kubelet would get wrong is
replaced by its local value: variables that name the pod's own fields become plain values, and
tokens and downward API files travel in a Secret of the pod's own. `mirror.py` makes the copies,
and `inbound.py` reads the way back.
"""

import hashlib
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

from vknode import Pod
from vknode.kube.objects import Object, uid_of
from vknode.podspec.containers import containers_of
from vknode.providers.cluster.kinds import CONFIG_MAP, SECRET, DataByKey, Kind
from vknode.providers.cluster.mirror import Copy, Need
from vknode.providers.cluster.platforms import platform_placement
from vknode.providers.cluster.records import (
    COPIED_FIELDS,
    FINALIZER,
    OwnerLabel,
    copied_keys,
    labels_with,
    records_for,
    sent_images,
)
from vknode.providers.cluster.references import mounted_volumes, references

_LOCAL_FIELDS = (
    # The local scheduler has dealt with these.
    "affinity",
    "nodeName",
    "nodeSelector",
    "overhead",
    "preemptionPolicy",
    "priority",
    "priorityClassName",
    "schedulerName",
    "schedulingGates",
    "schedulingGroup",
    "tolerations",
    "topologySpreadConstraints",
    # These name objects of the local cluster.
    "serviceAccount",
    "serviceAccountName",
    "subdomain",
    # These are for the local agent to act on.
    "activeDeadlineSeconds",
    "ephemeralContainers",
    "evictionResponders",
    "readinessGates",
)
_REMOTE_FIELD_PATH = re.compile(r"status\.(pod|host)IPs?|metadata\.\w+\['(?!vknode/).*'\]")
"""The remote's kubelet fills these in: the addresses, and the copied labels and annotations."""
_SUBSCRIPT = re.compile(r"metadata\.(?P<field>\w+)\['(?P<key>.*)'\]")
_RENAMED = {"kube-root-ca.crt": "vknode-root-ca.crt"}
"""Every cluster publishes its own kube-root-ca.crt, so the copy needs another name."""
_LONGEST_HOSTNAME = 63


def remote_pod(
    pod: Pod,
    key: str,
    namespace: str,
    label: OwnerLabel,
    variables: Mapping[str, str],
    *,
    node: Object | None = None,
    stored: Object | None = None,
) -> tuple[Object, dict[Copy, Need]]:
    """Return the manifest of the remote pod, and what it needs of each copy.

    The pod is named `key`, as is the Secret that carries its tokens and downward API files. Each
    container gets the `variables` before its own. `node` is the local Node. `stored` is the pod as
    the remote has admitted it, where an added container may mount a volume that the pod's own do
    not.
    """
    spec = _remote_spec(pod, variables, node)
    own_files = _move_files_to_secret(spec, pod, secret=key)

    originals = {CONFIG_MAP: pod.config_maps, SECRET: {**pod.secrets, key: own_files}}
    mounted = mounted_volumes(stored["spec"] if stored else spec)
    needs = _needs(spec, mounted, originals, namespace)

    all_volumes = [volume["name"] for volume in spec.get("volumes", ())]
    for reference in references(spec, all_volumes):
        reference.rename(_remote_name(reference.name))

    local = pod.manifest["metadata"]
    metadata = {
        "name": key,
        "namespace": namespace,
        "labels": local.get("labels", {}) | labels_with(label),
        "annotations": local.get("annotations", {}) | records_for(pod.manifest),
        "finalizers": [FINALIZER],
    }
    return {"metadata": metadata, "spec": spec}, needs


def _remote_spec(pod: Pod, variables: Mapping[str, str], node: Object | None) -> Object:
    """Return a copy of a pod's spec that has nothing of the local cluster, except in volumes."""
    local = pod.manifest["spec"]
    spec = {field: deepcopy(value) for field, value in local.items() if field not in _LOCAL_FIELDS}
    # Otherwise the pod would get a token and the Services of the remote cluster.
    spec["automountServiceAccountToken"] = False
    spec["enableServiceLinks"] = False
    spec |= platform_placement(local, node)
    # Otherwise the key would be its host name. Unlike the name of a pod, this field allows no dots.
    hostname = pod.name.replace(".", "-")[:_LONGEST_HOSTNAME].rstrip("-")
    spec.setdefault("hostname", hostname)
    for container in containers_of({"spec": spec}):
        container["env"] = _environment(container, pod.manifest, variables)
    return spec


def _environment(
    container: Object, manifest: Mapping[str, Any], variables: Mapping[str, str]
) -> list[Object]:
    """Return a container's `env`, with fields such as the pod's name written out."""
    env = [{"name": name, "value": value} for name, value in variables.items()]
    for variable in container.get("env", ()):
        path = _field_path_of(variable)
        if path and not _REMOTE_FIELD_PATH.fullmatch(path):
            literal = _field(manifest, path).replace("$", "$$")  # or a kubelet would expand it
            env.append({"name": variable["name"], "value": literal})
        else:
            env.append(variable)
    return env


def _field_path_of(variable: Object) -> str | None:
    reference: Mapping[str, str] = variable.get("valueFrom", {}).get("fieldRef", {})
    return reference.get("fieldPath")


def _field(manifest: Mapping[str, Any], path: str) -> str:
    """Return the value of a `fieldPath` in the local pod.

    It is not taken from the resolved variables, where a later one of the same name may have put a
    secret in its place.
    """
    subscript = _SUBSCRIPT.fullmatch(path)
    if subscript:
        entries = manifest["metadata"].get(subscript["field"], {})
        return str(entries.get(subscript["key"], ""))
    part, _, name = path.partition(".")
    if name == "host":  # the API server still accepts this old name
        name = "nodeName"
    return str(manifest[part].get(name, ""))


def _move_files_to_secret(spec: Object, pod: Pod, *, secret: str) -> dict[str, bytes]:
    """Have the volumes of a spec take tokens and downward API files from a Secret.

    This edits the spec, and returns the data that the Secret must have.
    """
    data: dict[str, bytes] = {}
    for volume in spec.get("volumes", ()):
        if "downwardAPI" in volume:
            volume["projected"] = {"sources": [{"downwardAPI": volume.pop("downwardAPI")}]}
        sources = volume.get("projected", {}).get("sources") or ()
        for source in sources:
            data |= _project_from_secret(source, pod, volume["name"], secret)
    return data


def _project_from_secret(source: Object, pod: Pod, volume: str, secret: str) -> dict[str, bytes]:
    """Point a projection of a token or of the pod's fields at a Secret, and return its data."""
    if not source or "configMap" in source or "secret" in source:
        return {}
    (projection,) = source.values()
    # A token has one path, and the downward API a list of items that each have one.
    paths = {item.get("path") for item in projection.get("items", [projection])}
    files = pod.volumes[volume].files if volume in pod.volumes else {}
    data = {}
    items = []
    for path, file in files.items():
        if path in paths:
            # A key may have no slash, and all of the pod's volumes share the Secret.
            key = hashlib.sha256(f"{volume}/{path}".encode()).hexdigest()[:16]
            data[key] = file.data
            items.append({"key": key, "path": path, "mode": file.mode})
    source.clear()
    if items:
        source["secret"] = {"name": secret, "items": items}
    else:  # with no items, a projection of the Secret would show all of its keys
        source["downwardAPI"] = {}
    return data


def _needs(
    spec: Object,
    mounted: Collection[str],
    originals: Mapping[Kind, Mapping[str, DataByKey]],
    namespace: str,
) -> dict[Copy, Need]:
    """Return what a spec reads of each ConfigMap and Secret. It must still have the local names."""
    needs: dict[Copy, Need] = {}
    for reference in references(spec, mounted):
        copy = Copy(reference.kind, namespace, _remote_name(reference.name))
        data = originals[reference.kind].get(reference.name)
        available = data or {}
        keys = frozenset(available if reference.keys is None else reference.keys)
        if copy in needs:
            keys |= needs[copy].keys
        needs[copy] = Need(data, keys)
    return needs


def _remote_name(name: str) -> str:
    return _RENAMED.get(name, name)


def copies_used_by(current: Object) -> set[Copy]:
    """Return the copies that a remote pod reads."""
    namespace = current["metadata"]["namespace"]
    mounted = mounted_volumes(current["spec"])
    found = references(current["spec"], mounted)
    return {Copy(reference.kind, namespace, reference.name) for reference in found}


def patch_for(current: Object, desired: Object) -> Object | None:
    """Return the patch that passes on the edits of a local pod, or None if there are none.

    What the remote has added to the pod, or rewritten in its spec, is left as it is.
    """
    metadata = _metadata_patch(current, desired)
    spec = _images_patch(current, desired)
    if not metadata and not spec:
        return None
    return {"metadata": metadata | {"uid": uid_of(current)}, "spec": spec}


def _images_patch(current: Object, desired: Object) -> Object:
    """Return a patch of the spec for each image that differs from the one that was last sent."""
    sent = sent_images(current)
    patch = {}
    for field in ("initContainers", "containers"):
        edited = []
        for container in desired["spec"].get(field, ()):
            name = container["name"]
            if name in sent and sent[name] != container["image"]:
                edited.append({"name": name, "image": container["image"]})
        if edited:
            patch[field] = edited
    return patch


def _metadata_patch(current: Object, desired: Object) -> Object:
    """Return a patch of the labels, annotations and finalizers. It removes only what we copied."""
    has = current["metadata"]
    wants = desired["metadata"]
    patch: Object = {}
    for field in COPIED_FIELDS:
        present = has.get(field, {})
        changes = {key: value for key, value in wants[field].items() if present.get(key) != value}
        for key in copied_keys(current, field):
            if key in present and key not in wants[field]:
                changes[key] = None
        if changes:
            patch[field] = changes
    finalizers = has.get("finalizers", ())
    missing = [name for name in wants.get("finalizers", ()) if name not in finalizers]
    if missing and "deletionTimestamp" not in has:  # from then on, none may be added
        patch["finalizers"] = missing
    return patch
