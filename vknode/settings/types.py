"""The kinds of value that a setting can have, each read from text or from YAML alike."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, IPvAnyAddress

from vknode import values
from vknode.label_selector import LabelSelector

T = TypeVar("T")

_EFFECTS = {effect.lower(): effect for effect in ("NoSchedule", "PreferNoSchedule", "NoExecute")}
_YEAR = 365 * 24 * 3600
MOST_NODES = 100_000


@dataclass(frozen=True)
class Taint:
    key: str
    value: str | None  # None stands for the provider's name
    effect: str


DEFAULT_TAINT = Taint("virtual-kubelet.io/provider", None, "NoSchedule")


def _checked(check: Callable[[T], object]) -> AfterValidator:
    def validate(value: T) -> T:
        check(value)
        return value

    return AfterValidator(validate)


def _interval(value: object) -> float:
    seconds = values.parse_duration(value)
    if not 0 < seconds <= _YEAR:
        raise ValueError("must be more than zero" if seconds <= 0 else "must be at most a year")
    return seconds


def _items(value: object) -> list[Any]:
    """The items of `a,b`, or of a list of such texts, as a repeated flag gives."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in _items(part)]
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value]


def _map(value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        if any(isinstance(item, list | Mapping) for item in value.values()):
            raise ValueError("each value must be plain text")
        return {str(key): "" if item is None else str(item) for key, item in value.items()}
    result: dict[str, str] = {}
    for item in _items(value):
        key, equals, text = map(str.strip, str(item).partition("="))
        if not equals:
            raise ValueError(f"{item!r} is not of the form key=value")
        if result.setdefault(key, text) != text:
            raise ValueError(f"{key!r} is given twice")
    return result


def _taint(item: object) -> Taint:
    if isinstance(item, Mapping):  # as a Node's spec has it
        if unknown := item.keys() - {"key", "value", "effect"}:
            raise ValueError(f"a taint has a key, a value and an effect, but no {unknown.pop()!r}")
        item = Taint(*(str(item.get(name) or "").strip() for name in ("key", "value", "effect")))
    elif not isinstance(item, Taint):
        pair, _, effect = str(item).rpartition(":")
        key, _, value = pair.partition("=")
        item = Taint(key.strip(), value.strip(), effect.strip())
    if item.effect.lower() not in _EFFECTS:
        raise ValueError("must be key=value:Effect, with NoSchedule, PreferNoSchedule or NoExecute")
    values.check_labels({item.key: item.value or ""})
    return Taint(item.key, item.value, _EFFECTS[item.effect.lower()])


def _taints(value: object) -> tuple[Taint, ...]:
    taints = tuple(dict.fromkeys(map(_taint, _items(value))))
    if len({(taint.key, taint.effect) for taint in taints}) < len(taints):
        raise ValueError("two taints have the same key and effect")
    return taints


def _node_ips(value: object) -> tuple[str, ...]:
    addresses = [ip_address(str(item)) for item in _items(value)]
    if len({address.version for address in addresses}) < len(addresses):
        raise ValueError("must be at most one IPv4 and one IPv6 address")
    if any(address.is_unspecified or address.is_multicast for address in addresses):
        raise ValueError("must be an address that can be dialled")
    return tuple(map(str, addresses))


def _servers(value: object) -> tuple[str, ...]:
    return tuple(str(ip_address(str(item))) for item in _items(value))


def _listen_address(value: object) -> object:
    if not isinstance(value, str):
        return value
    if value.strip().lower() == "off":
        return None
    host, colon, port = value.strip().rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536):
        raise ValueError("must be HOST:PORT, :PORT or off")
    return host.strip("[]"), int(port)


def _server(value: object) -> object:
    if not isinstance(value, str):
        return value
    url = urlsplit(text if "://" in (text := value.strip()) else f"https://{text}")
    if url.scheme != "https" or not url.hostname or url.path.strip("/"):
        raise ValueError("must be https://HOST or https://HOST:PORT")
    return url.hostname, url.port or 443


def _selector(text: str) -> str:
    LabelSelector(text)
    if not text.replace(",", "").strip():
        raise ValueError("must not be empty, which would match every Node")
    return text


def _one_annotation(value: object) -> object:
    if not isinstance(value, str):
        return value
    key, equals, text = map(str.strip, value.partition("="))
    if not equals:
        raise ValueError("must be KEY=VALUE, such as kwok.x-k8s.io/node=fake")
    values.check_key(key)
    return key, text


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Word = BeforeValidator(_word)
Items = BeforeValidator(_items)
Switch = Annotated[bool, Word]
Interval = Annotated[float, BeforeValidator(_interval)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
ObjectName = Annotated[str, _checked(values.check_subdomain)]
Labels = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_labels)]
Annotations = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_annotations)]
Capacity = Annotated[dict[str, str], BeforeValidator(_map), _checked(values.check_capacity)]
Taints = Annotated[tuple[Taint, ...], BeforeValidator(_taints)]
NodeIPs = Annotated[tuple[str, ...], BeforeValidator(_node_ips)]
ServerIPs = Annotated[tuple[str, ...], BeforeValidator(_servers)]
Server = Annotated[tuple[str, int], BeforeValidator(_server)]
ListenIPs = Annotated[tuple[IPvAnyAddress, ...], Items]
ListenAddress = Annotated[tuple[str, int] | None, BeforeValidator(_listen_address)]
Selector = Annotated[str, AfterValidator(_selector)]
Annotation = Annotated[tuple[str, str], BeforeValidator(_one_annotation)]


class NodeGroup(BaseModel):
    """Nodes of one shape. What it says overrides the settings that all nodes share."""

    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    name: ObjectName
    count: Annotated[int, Field(ge=0, le=MOST_NODES)] = 1
    capacity: Capacity = {}
    labels: Labels = {}
    annotations: Annotations = {}
    taints: Taints = ()

    @property
    def node_names(self) -> list[str]:
        return [f"{self.name}-{number}" for number in range(self.count)]


def _check_groups(groups: tuple[NodeGroup, ...]) -> None:
    if groups and not 0 < sum(group.count for group in groups) <= MOST_NODES:
        raise ValueError(f"must have between 1 and {MOST_NODES} nodes in all")
    for name, count in Counter(group.name for group in groups).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice")
    for group in groups:
        if len(f"{group.name}-{max(0, group.count - 1)}") > 63:
            raise ValueError(f"{group.name!r} is too long: a hostname label has 63 characters")


NodeGroups = Annotated[tuple[NodeGroup, ...], _checked(_check_groups)]
