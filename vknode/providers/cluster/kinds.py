"""The kinds of object that are mirrored, and what the copy of each looks like. No I/O.

`mirror.py` treats all kinds alike, so a new kind is a new entry in `KINDS`.
"""

import base64
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from vknode.kube.objects import BinaryData, Object

DataByKey: TypeAlias = Mapping[str, bytes]
"""This is what a ConfigMap or a Secret holds."""

PULL_SECRET_TYPES = {
    ".dockerconfigjson": "kubernetes.io/dockerconfigjson",
    ".dockercfg": "kubernetes.io/dockercfg",
}
"""These are the keys that may hold pull credentials, each with the type of Secret that has it."""


@dataclass(frozen=True)
class Kind:
    """This is a kind of object that can be mirrored."""

    plural: str
    body: Callable[[DataByKey], Object]
    """This makes every field of a copy but its metadata, with None for one that must be absent."""


def _config_map(data: DataByKey) -> Object:
    binary = {key: value for key, value in data.items() if isinstance(value, BinaryData)}
    text = {key: value.decode() for key, value in data.items() if key not in binary}
    return {"data": text or None, "binaryData": _encoded(binary)}


def _secret(data: DataByKey) -> Object:
    return {"type": _secret_type(data), "data": _encoded(data)}


def _secret_type(data: DataByKey) -> str:
    """Return Opaque, unless the data is that of a pull secret.

    A kubelet takes pull credentials only from those types. Any other could wake a controller.
    """
    for key, secret_type in PULL_SECRET_TYPES.items():
        if _is_json_object(data.get(key, b"")):
            return secret_type
    return "Opaque"


def _is_json_object(value: bytes) -> bool:
    """Say whether a value is a JSON object, as the API server demands in a pull secret."""
    try:
        return isinstance(json.loads(value.decode()), dict)
    except (ValueError, RecursionError):
        return False


def _encoded(data: DataByKey) -> dict[str, str] | None:
    return {key: base64.b64encode(value).decode() for key, value in data.items()} or None


CONFIG_MAP = Kind("configmaps", _config_map)
SECRET = Kind("secrets", _secret)
KINDS = (CONFIG_MAP, SECRET)
