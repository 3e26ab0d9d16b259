"""The `devices` of a node group. `node/devices.py` publishes them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from vknode.podspec.values import parse_quantity

# These limits are those of one ResourceSlice.
_MOST_DEVICES = 128
_MOST_PROPERTIES = 32
_LONGEST_VALUE = 64
_DRIVER = r"^[a-z0-9]([-a-z0-9]{0,50}[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
_PROPERTY = re.compile(r"([a-z0-9.-]{1,63}/)?[A-Za-z_][A-Za-z0-9_]{0,31}")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_TYPES = ("string", "int", "bool", "version")


def _property_name(name: str) -> str:
    if not _PROPERTY.fullmatch(name):
        raise ValueError("must be a name of up to 32 letters, digits and _, or DOMAIN/NAME")
    return name


def _attribute(value: object) -> dict[str, Any]:
    """Return an attribute as the API has it. Unless it names its type, its look decides."""
    if isinstance(value, Mapping):
        if len(value) != 1 or next(iter(value)) not in _TYPES:
            raise ValueError(f"must be a plain value, or have one of the keys {', '.join(_TYPES)}")
        ((kind, given),) = value.items()
        text = str(given).strip()
    else:
        text = str(value).strip()
        kind = "int" if _INTEGER.fullmatch(text) else "string"
        if text.lower() in ("true", "false"):
            kind = "bool"
    if len(text) > _LONGEST_VALUE:
        raise ValueError(f"must have at most {_LONGEST_VALUE} characters")
    match kind, text.lower():
        case "int", _:
            return {kind: int(text)}
        case "bool", "true" | "false" as word:
            return {kind: word == "true"}
        case "bool", _:
            raise ValueError("must be true or false")
    return {kind: text}


def _quantity(value: object) -> str:
    text = str(value).strip()
    parse_quantity(text)
    return text


_Name = Annotated[str, AfterValidator(_property_name)]
_Driver = Annotated[
    str,
    Field(pattern=_DRIVER, max_length=63),
    BeforeValidator(lambda name: str(name).strip().lower()),
]


class DeviceSet(BaseModel):
    """This describes devices of one kind, of which each node of a group has `count`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    driver: _Driver
    count: Annotated[int, Field(ge=0)] = 1
    attributes: dict[_Name, Annotated[dict[str, Any], BeforeValidator(_attribute)]] = {}
    capacity: dict[_Name, Annotated[str, BeforeValidator(_quantity)]] = {}


def check_device_sets(sets: Sequence[DeviceSet]) -> None:
    """Raise ValueError if a node could not publish these."""
    counts = Counter[str]()
    for device_set in sets:
        counts[device_set.driver] += device_set.count
        if counts[device_set.driver] > _MOST_DEVICES:
            raise ValueError(f"a node has at most {_MOST_DEVICES} devices of one driver")
        if len(device_set.attributes) + len(device_set.capacity) > _MOST_PROPERTIES:
            raise ValueError(f"a device has at most {_MOST_PROPERTIES} attributes and capacities")
