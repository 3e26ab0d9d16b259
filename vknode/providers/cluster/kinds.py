"""The kinds of object that are mirrored. A new kind is a new adapter in KINDS."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from vknode.kube.objects import Object

Data: TypeAlias = Mapping[str, bytes]

_SECRET_TYPES = {
    ".dockerconfigjson": "kubernetes.io/dockerconfigjson",
    ".dockercfg": "kubernetes.io/dockercfg",
}


@dataclass(frozen=True)
class Kind:
    plural: str
    body: Callable[[Data], Object]
    """Every field of a copy but its metadata, with None for one that must be absent."""


def _config_map(data: Data) -> Object:
    text, binary = {}, {}
    for key, value in data.items():
        try:
            text[key] = value.decode()
        except UnicodeDecodeError:
            binary[key] = value
    return {"data": text or None, "binaryData": _encoded(binary)}


def _secret(data: Data) -> Object:
    """A kubelet takes pull credentials only from these types. Any other could wake a controller."""
    kind = next((kind for key, kind in _SECRET_TYPES.items() if key in data), "Opaque")
    return {"type": kind, "data": _encoded(data)}


def _encoded(data: Data) -> dict[str, str] | None:
    return {key: base64.b64encode(value).decode() for key, value in data.items()} or None


CONFIG_MAP, SECRET = KINDS = Kind("configmaps", _config_map), Kind("secrets", _secret)
