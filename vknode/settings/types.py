"""The kinds of value that a setting can have, each read from text or from YAML alike.

A flag or a variable gives text, a repeated flag gives a list of texts, and a file or a program
may give a list, a map or the finished value. Each type here is a plain Python type with a function
that pydantic calls first, to bring all of those to one form. Such a function raises ValueError
with the rule that was broken, and `files.config_error` adds the setting's name and value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, IPvAnyAddress
from pydantic_core import PydanticUseDefault

from vknode.podspec import values
from vknode.podspec.label_selector import LabelSelector
from vknode.settings.devices import DeviceSet, check_device_sets
from vknode.settings.files import refuse_repeats

T = TypeVar("T")

MOST_NODES = 100_000

_HIGHEST_PORT = 65535
_HTTPS_PORT = 443
_YEAR = 365 * 24 * 3600
_EFFECTS = {effect.lower(): effect for effect in ("NoSchedule", "PreferNoSchedule", "NoExecute")}
# Go's virtual-kubelet has these levels besides ours.
_NEAREST_LOG_LEVEL = {"trace": "debug", "warn": "warning", "fatal": "error", "panic": "error"}


def _checked(check: Callable[[T], object]) -> AfterValidator:
    """Make a validator from a function that only raises ValueError, and converts nothing."""

    def validate(value: T) -> T:
        check(value)
        return value

    return AfterValidator(validate)


# Single values


def _word(value: object) -> object:
    """Make a text comparable, whatever its letter case and the space around it."""
    if isinstance(value, str):
        return value.strip().lower()
    return value


def _log_level(value: object) -> object:
    word = _word(value)
    return _NEAREST_LOG_LEVEL.get(str(word), word)


def _interval(value: object) -> float:
    seconds = values.parse_duration(value)
    if seconds <= 0:
        raise ValueError("must be more than zero")
    if seconds > _YEAR:
        raise ValueError("must be at most a year")
    return seconds


def _default_if_zero(value: object) -> object:
    """Take a duration of zero to mean the default, as a Go program's arguments may have one."""
    if value is not None and values.parse_duration(value) == 0:
        raise PydanticUseDefault
    return value


def _check_selector(text: str) -> None:
    LabelSelector(text)
    if not text.replace(",", "").strip():
        raise ValueError("must not be empty, which would match every Node")


Word = BeforeValidator(_word)
ZeroIsUnset = BeforeValidator(_default_if_zero)
Switch = Annotated[bool, Word]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_log_level)]
Interval = Annotated[float, BeforeValidator(_interval)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
ObjectName = Annotated[str, _checked(values.check_subdomain)]
Selector = Annotated[str, _checked(_check_selector)]


# Lists and maps


def _items(value: object) -> list[Any]:
    """Return the items of a text such as `a,b`, or of the list of texts from a repeated flag."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value]


def _map(value: object) -> dict[str, str]:
    """Return a map of texts, from a file's mapping or from items such as `a=1,b=2`."""
    if isinstance(value, Mapping):
        return _map_from_mapping(value)
    result: dict[str, str] = {}
    for item in _items(value):
        key, equals, text = map(str.strip, str(item).partition("="))
        if not equals:
            raise ValueError(f"{item!r} is not of the form key=value")
        if key in result and result[key] != text:
            raise ValueError(f"{key!r} is given twice")
        result[key] = text
    return result


def _map_from_mapping(mapping: Mapping[Any, Any]) -> dict[str, str]:
    result = {}
    for key, item in mapping.items():
        if isinstance(item, list | Mapping):
            raise ValueError("each value must be plain text")
        result[str(key)] = "" if item is None else str(item)
    return result


def _one_annotation(value: object) -> object:
    if not isinstance(value, str):
        return value
    key, equals, text = map(str.strip, value.partition("="))
    if not equals:
        raise ValueError("must be KEY=VALUE, such as kwok.x-k8s.io/node=fake")
    values.check_key(key)
    return key, text


Items = BeforeValidator(_items)
Labels = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_labels)]
Annotations = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_annotations)]
Capacity = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_capacity)]
Annotation = Annotated[tuple[str, str], BeforeValidator(_one_annotation)]


# Taints


@dataclass(frozen=True)
class Taint:
    """This is a taint with which the agent registers a Node."""

    key: str
    value: str | None  # None stands for the provider's name
    effect: str


DEFAULT_TAINT = Taint("virtual-kubelet.io/provider", None, "NoSchedule")


def _taints(value: object) -> tuple[Taint, ...]:
    given = [_taint(item) for item in _items(value)]
    taints = tuple(dict.fromkeys(given))  # an exact repeat does no harm
    keys_and_effects = {(taint.key, taint.effect) for taint in taints}
    if len(keys_and_effects) < len(taints):
        raise ValueError("two taints have the same key and effect")
    return taints


def _taint(item: object) -> Taint:
    """Return a checked taint, whose effect has the letter case that the API demands."""
    if isinstance(item, Mapping):
        taint = _taint_from_mapping(item)
    elif isinstance(item, Taint):
        taint = item
    else:
        taint = _taint_from_text(str(item))
    effect = _EFFECTS.get(taint.effect.lower())
    if not effect:
        raise ValueError("must be key=value:Effect, with NoSchedule, PreferNoSchedule or NoExecute")
    values.check_labels({taint.key: taint.value or ""})
    return Taint(taint.key, taint.value, effect)


def _taint_from_mapping(mapping: Mapping[Any, Any]) -> Taint:
    """Read a taint that is written as in a Node's spec."""
    names = ("key", "value", "effect")
    unknown = mapping.keys() - set(names)
    if unknown:
        raise ValueError(f"a taint has a key, a value and an effect, but no {unknown.pop()!r}")
    parts = {name: str(mapping.get(name) or "").strip() for name in names}
    return Taint(**parts)


def _taint_from_text(text: str) -> Taint:
    """Read a taint that is written as for kubectl, as `key=value:Effect` or `key:Effect`."""
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    return Taint(key.strip(), value.strip(), effect.strip())


Taints = Annotated[tuple[Taint, ...], BeforeValidator(_taints)]


# Addresses


def _node_ips(value: object) -> tuple[str, ...]:
    addresses = [ip_address(str(item)) for item in _items(value)]
    families = {address.version for address in addresses}
    if len(families) < len(addresses):
        raise ValueError("must be at most one IPv4 and one IPv6 address")
    if any(address.is_unspecified or address.is_multicast for address in addresses):
        raise ValueError("must be an address that can be dialled")
    return tuple(map(str, addresses))


def _server_ips(value: object) -> tuple[str, ...]:
    addresses = [ip_address(str(item)) for item in _items(value)]
    return tuple(map(str, addresses))


def _server(value: object) -> object:
    """Return the host and port of an HTTPS URL, whose scheme may be left out."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if "://" not in text:
        text = f"https://{text}"
    url = urlsplit(text)
    if url.scheme != "https" or not url.hostname or url.path.strip("/"):
        raise ValueError("must be https://HOST or https://HOST:PORT")
    return url.hostname, url.port or _HTTPS_PORT


def _listen_address(value: object) -> object:
    """Return the host and port of `HOST:PORT` or `:PORT`, or None for `off`."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.lower() in ("off", ""):
        return None
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) <= _HIGHEST_PORT):
        raise ValueError("must be HOST:PORT, :PORT or off")
    return host.strip("[]"), int(port)


NodeIPs = Annotated[tuple[str, ...], BeforeValidator(_node_ips)]
ServerIPs = Annotated[tuple[str, ...], BeforeValidator(_server_ips)]
Server = Annotated[tuple[str, int], BeforeValidator(_server)]
ListenIPs = Annotated[tuple[IPvAnyAddress, ...], Items]
ListenAddress = Annotated[tuple[str, int] | None, BeforeValidator(_listen_address)]


# Node groups


class NodeGroup(BaseModel):
    """This describes nodes of one shape. It overrides the settings that all nodes share."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    name: ObjectName
    count: Annotated[int, Field(ge=0, le=MOST_NODES)] = 1
    capacity: Capacity = {}
    labels: Labels = {}
    annotations: Annotations = {}
    taints: Taints = ()
    devices: Annotated[tuple[DeviceSet, ...], _checked(check_device_sets)] = ()


def _check_groups(groups: tuple[NodeGroup, ...]) -> None:
    total = sum(group.count for group in groups)
    if groups and not 0 < total <= MOST_NODES:
        raise ValueError(f"must have between 1 and {MOST_NODES} nodes in all")
    refuse_repeats(group.name for group in groups)
    for group in groups:
        last_number = max(0, group.count - 1)
        if len(f"{group.name}-{last_number}") > values.MAX_DNS_LABEL_LENGTH:
            raise ValueError(f"{group.name!r} is too long: a hostname label has 63 characters")


NodeGroups = Annotated[tuple[NodeGroup, ...], _checked(_check_groups)]
