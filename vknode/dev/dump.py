"""Reading the file of `--load`, and making its objects fit for another cluster. No requests.

The file is what `kubectl get -o yaml` prints, or a kwokctl snapshot in YAML: any number of
documents, each an object or a list of them. `load.py` creates the objects.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vknode.errors import ConfigError
from vknode.kube.objects import Object
from vknode.node.desired import VIRTUAL_LABEL
from vknode.system.yaml_loader import BoundedLoader

LOADED_SELECTOR = f"{VIRTUAL_LABEL}=true"
"""Each loaded Node gets this label, by which the agent then manages it."""

_SIZE_LIMIT = 256 * 2**20
_KEPT_METADATA = ("name", "namespace", "labels", "annotations", "finalizers")
# These describe the old cluster's own machinery, and the new one makes its own.
_LEFT_OUT = ("ComponentStatus", "Event", "IPAddress", "Lease", "ServiceCIDR")
# Each path comes after those above it, and `[]` stands for the items of a list.
_SHAPES: dict[str, type] = {
    "metadata.namespace": str,
    "metadata.uid": str,
    "metadata.labels": dict,
    "metadata.ownerReferences": list,
    "metadata.ownerReferences.[]": dict,
    "metadata.ownerReferences.[].uid": str,
    "spec": dict,
    "spec.claimRef": dict,
    "spec.names": dict,
    "spec.nodeName": str,
    "spec.priorityClassName": str,
    "spec.runtimeClassName": str,
    "spec.serviceAccountName": str,
    "status": dict,
}
_BUILT_IN_GROUPS = (
    *("admissionregistration", "apiextensions", "apiregistration", "certificates", "coordination"),
    *("discovery", "events", "flowcontrol.apiserver", "networking", "node", "rbac.authorization"),
    *("resource", "scheduling", "storage"),
)
_NAME_OF_TYPE: dict[type, str] = {str: "text", list: "a list", dict: "keys and values"}
_MANAGER_LABELS = ("endpointslice.kubernetes.io/managed-by", "endpoints.kubernetes.io/managed-by")


class _DumpLoader(BoundedLoader):
    """This loader takes as many values as a file could hold with no alias."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.most_values = max(self.most_values, len(stream))


def read_dump(path: Path) -> list[Object]:
    """Return the objects of a file that are to be created. Raises ConfigError. This blocks."""
    try:
        with path.open("rb") as file:
            data = file.read(_SIZE_LIMIT + 1)
        if len(data) > _SIZE_LIMIT:
            raise ValueError("larger than 256 MiB")
        objects: list[Object] = []
        for document in yaml.load_all(data, _DumpLoader):
            objects += _objects_in(document)
        if not objects:
            raise ValueError("it holds no object")
    except OSError as error:
        raise ConfigError(f"--load {path}: {error.strerror}") from error
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"--load {path}: it is not YAML. With kwokctl, save a snapshot with --format=k8s"
        ) from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        on_one_line = " ".join(str(error).split())
        raise ConfigError(f"--load {path}: {on_one_line}") from error
    return [obj for obj in objects if not _is_left_out(obj)]


def _objects_in(document: Any) -> Iterator[Object]:
    match document:
        case None:
            return
        case {"apiVersion": str(version), "kind": str(kind), "items": list() | None as items} if (
            kind.endswith("List")
        ):
            # The items of a list from the API itself do not say what they are.
            implied = {"apiVersion": version, "kind": kind.removesuffix("List")}
            for item in items or ():
                yield from _objects_in(implied | item if isinstance(item, dict) else item)
        case {"apiVersion": str(), "kind": str(kind), "metadata": {"name": str()}} if kind:
            _check_shape(document)
            yield dict(document)
        case _:
            raise ValueError("each object must have apiVersion, kind and metadata.name")


def _check_shape(obj: Object) -> None:
    """Raise ValueError if a field that we read has the wrong type. The server checks others."""
    for path, kind in _SHAPES.items():
        if not path.startswith("metadata.") and not is_built_in(obj):
            continue
        values: list[Any] = [obj]
        for key in path.split("."):
            if key == "[]":
                values = [item for value in values for item in value]
            else:
                values = [value[key] for value in values if value.get(key) is not None]
        if not all(isinstance(value, kind) for value in values):
            name = obj["metadata"]["name"]
            raise ValueError(f"{obj['kind']} {name}: {path} must be {_NAME_OF_TYPE[kind]}")


def _is_left_out(obj: Object) -> bool:
    if obj["kind"] in _LEFT_OUT:
        return is_built_in(obj)
    labels = obj["metadata"].get("labels") or {}
    return obj["kind"].startswith("Endpoint") and any(key in labels for key in _MANAGER_LABELS)


def is_built_in(obj: Object) -> bool:
    """Say whether an object's kind is one of Kubernetes' own, and so not just of the same name."""
    group, _, _ = obj["apiVersion"].rpartition("/")
    return "." not in group or group.removesuffix(".k8s.io") in _BUILT_IN_GROUPS


def of_kind(objects: list[Object], kind: str) -> list[Object]:
    """Return the objects of one of Kubernetes' own kinds."""
    return [obj for obj in objects if obj["kind"] == kind and is_built_in(obj)]


def portable(obj: Object) -> Object:
    """Return an object without what the old cluster has assigned, and without its owners."""
    metadata = {key: obj["metadata"][key] for key in _KEPT_METADATA if key in obj["metadata"]}
    fresh = obj | {"metadata": metadata}
    status = fresh.pop("status", None) or {}
    if not is_built_in(obj):
        return fresh

    spec = dict(obj.get("spec") or {})
    match obj["kind"]:
        case "Node":
            metadata["labels"] = (metadata.get("labels") or {}) | {VIRTUAL_LABEL: "true"}
            sizes = ("capacity", "allocatable")
            fresh["status"] = {key: status[key] for key in sizes if key in status}
        case "Pod":
            spec.pop("ephemeralContainers", None)  # no new pod may have any
        case "Service" if spec.get("clusterIP") != "None":
            for key in ("clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy"):
                spec.pop(key, None)
        case "Job" if "selector" in spec:
            spec["manualSelector"] = True  # since it and the pods' labels have the old UID
    return fresh | {"spec": spec} if spec else fresh


def missing_prerequisites(objects: list[Object]) -> list[Object]:
    """Make up what the objects cannot be created without, unless the dump has it."""
    needed: list[Object] = []
    for obj in objects:
        namespace = obj["metadata"].get("namespace")
        if namespace:
            needed.append(_made_up("v1", "Namespace", {"name": namespace}))
    for pod in of_kind(objects, "Pod"):
        needed += _needed_by(pod)
    by_identity = {_identity(obj): obj for obj in needed}
    for obj in objects:
        by_identity.pop(_identity(obj), None)
    return list(by_identity.values())


def _needed_by(pod: Object) -> Iterator[Object]:
    """Yield the objects that admission looks up for a pod."""
    spec = pod.get("spec") or {}
    account = {
        "name": spec.get("serviceAccountName") or "default",
        "namespace": pod["metadata"].get("namespace") or "default",
    }
    yield _made_up("v1", "ServiceAccount", account)
    priority_class = spec.get("priorityClassName")
    if priority_class and not priority_class.startswith("system-"):
        made_up = _made_up("scheduling.k8s.io/v1", "PriorityClass", {"name": priority_class})
        policy = spec.get("preemptionPolicy")
        yield made_up | {"value": spec.get("priority", 0), "preemptionPolicy": policy}
    if spec.get("runtimeClassName"):
        made_up = _made_up("node.k8s.io/v1", "RuntimeClass", {"name": spec["runtimeClassName"]})
        overhead = {"overhead": {"podFixed": spec["overhead"]}} if "overhead" in spec else {}
        yield made_up | {"handler": "mock"} | overhead


def _made_up(api_version: str, kind: str, metadata: Object) -> Object:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _identity(obj: Object) -> tuple[str, str, str]:
    return obj["kind"], obj["metadata"].get("namespace", ""), obj["metadata"]["name"]
