"""The syntax of Kubernetes' small values. Each check raises ValueError with what is expected."""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import durationpy

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?")
_UNITS = {
    **{unit: Decimal(1000) ** (power - 3) for power, unit in enumerate([*"num", "", *"kMGTPE"])},
    **{f"{unit}i": Decimal(1024) ** power for power, unit in enumerate("KMGTPE", start=1)},
}
_NATIVE_RESOURCE = re.compile(r"cpu|memory|pods|ephemeral-storage|hugepages-\w+")


def parse_duration(value: object) -> float:
    """Seconds from `1m30s`, a plain number or a timedelta."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = "".join(str(value).lower().split())
    try:
        seconds = durationpy.from_str(text).total_seconds() if text[-1:].isalpha() else float(text)
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError("must be a duration such as 500ms, 10s or 1m30s")
    return seconds


def parse_quantity(text: str) -> Decimal:
    """The amount that `500m` or `32Gi` stands for. Raises ValueError."""
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError(f"{text!r} is not a quantity such as 2, 500m or 32Gi")
    number, unit = match.groups(default="")
    return Decimal(number) * _UNITS[unit] if unit in _UNITS else Decimal(text)


def timestamp(moment: datetime) -> str:
    """A time as the API stores it, in whole seconds."""
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def micro_timestamp(moment: datetime) -> str:
    """A time as Leases need it: always with six fractional digits."""
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def check_subdomain(name: str) -> None:
    if len(name) > 253 or not _SUBDOMAIN.fullmatch(name):
        raise ValueError("must be lower-case letters, digits, '-' and '.', such as my-node")


def check_key(key: str) -> None:
    """Check the key of a label, an annotation or a taint."""
    prefix, slash, name = key.rpartition("/")
    if not _NAME.fullmatch(name) or (
        slash and (len(prefix) > 253 or not _SUBDOMAIN.fullmatch(prefix))
    ):
        raise ValueError(f"{key!r} is not a key such as tier or example.com/tier")


def check_labels(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        check_key(key)
        if value and not _NAME.fullmatch(value):
            raise ValueError(
                f"{value!r} is not a label value: up to 63 letters, digits, '-', '_' and '.',"
                " with a letter or digit at each end"
            )


def check_annotations(annotations: Mapping[str, str]) -> None:
    for key in annotations:
        check_key(key)
        if key.startswith("vknode/"):
            raise ValueError(f"{key!r} is in vknode's own prefix")
    if sum(len(f"{key}{value}".encode()) for key, value in annotations.items()) > 128 * 1024:
        raise ValueError("annotations must not exceed 128 KiB in all")


def check_capacity(capacity: Mapping[str, str]) -> None:
    for name, text in capacity.items():
        check_key(name)
        if "/" not in name and not _NATIVE_RESOURCE.fullmatch(name):
            raise ValueError(
                f"{name!r} is not a resource: use cpu, memory, pods, ephemeral-storage,"
                " hugepages-SIZE or a name such as nvidia.com/gpu"
            )
        amount = parse_quantity(text)
        if (name == "pods" or "/" in name) and amount != int(amount):
            raise ValueError(f"{name} must be a whole number")
