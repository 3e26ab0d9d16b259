"""The syntax of Kubernetes' small values: durations, quantities, times, names and labels.

Each `parse_` and `check_` function raises ValueError with what it expects. The message is written
for the user, and the caller puts the name of the setting or field before it.
"""

import math
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import durationpy

MAX_DNS_LABEL_LENGTH = 63
"""A host name has at most this many characters between two dots."""

_MAX_SUBDOMAIN_LENGTH = 253
_MAX_TEXT_LENGTH = 4096
# This is half of what the API allows an object, which leaves room for the annotations of others.
_MAX_ANNOTATION_BYTES = 128 * 1024

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_SUBDOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NATIVE_RESOURCE = re.compile(r"cpu|memory|pods|ephemeral-storage|hugepages-\w+")

_QUANTITY = re.compile(
    r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)"  # the number
    r"([eE][-+]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?"  # an exponent, or a binary or decimal suffix
)
_DECIMAL_SUFFIXES = ("n", "u", "m", "", "k", "M", "G", "T", "P", "E")
_BINARY_SUFFIXES = ("Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_FACTORS = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(_DECIMAL_SUFFIXES, start=-3)},
    **{suffix: Decimal(1024) ** power for power, suffix in enumerate(_BINARY_SUFFIXES, start=1)},
}


def parse_duration(value: object) -> float:
    """Return the seconds in a text such as `1m30s`, in a plain number or in a timedelta."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    text = "".join(str(value).lower().split())
    has_unit = text[-1:].isalpha()
    try:
        seconds = durationpy.from_str(text).total_seconds() if has_unit else float(text)
    except ValueError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError("must be a duration such as 500ms, 10s or 1m30s")
    return seconds


def parse_quantity(text: str) -> Decimal:
    """Return the amount that a quantity such as `500m` or `32Gi` stands for."""
    match = _QUANTITY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a quantity such as 2, 500m or 32Gi")
    number, suffix = match.groups(default="")
    if suffix in _FACTORS:
        return Decimal(number) * _FACTORS[suffix]
    return Decimal(text)  # it ends in an exponent, which Decimal reads by itself


def as_text(value: object) -> str:
    """Return a value as text of a bounded length, which the API server stores unchanged."""
    text = str(value)[:_MAX_TEXT_LENGTH]
    return text.encode(errors="replace").decode()  # without lone surrogates


def timestamp(moment: datetime) -> str:
    """Spell a time as the API stores it, in whole seconds."""
    return moment.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def micro_timestamp(moment: datetime) -> str:
    """Spell a time as Leases need it, which is always with six fractional digits."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def check_subdomain(name: str) -> None:
    """Check a name that must be a DNS subdomain, as those of most objects must."""
    if not _is_subdomain(name):
        raise ValueError("must be lower-case letters, digits, '-' and '.', such as my-node")


def check_key(key: str) -> None:
    """Check the key of a label, an annotation or a taint."""
    prefix, slash, name = key.rpartition("/")
    prefix_is_valid = not slash or _is_subdomain(prefix)
    if not (prefix_is_valid and _NAME.fullmatch(name)):
        raise ValueError(f"{key!r} is not a key such as tier or example.com/tier")


def check_labels(labels: Mapping[str, str]) -> None:
    """Check the keys and values of labels. A value may be empty."""
    for key, value in labels.items():
        check_key(key)
        if value and not _NAME.fullmatch(value):
            raise ValueError(
                f"{value!r} is not a label value: up to 63 letters, digits, '-', '_' and '.',"
                " with a letter or digit at each end"
            )


def check_annotations(annotations: Mapping[str, str]) -> None:
    """Check the keys and the total size of the annotations that a user or a provider gives."""
    for key in annotations:
        check_key(key)
        if key.startswith("vknode/"):
            raise ValueError(f"{key!r} is in vknode's own prefix")
    size = sum(len(f"{key}{value}".encode()) for key, value in annotations.items())
    if size > _MAX_ANNOTATION_BYTES:
        raise ValueError("annotations must not exceed 128 KiB in all")


def check_capacity(capacity: Mapping[str, str]) -> None:
    """Check the names and quantities of a Node's resources."""
    for name, text in capacity.items():
        check_key(name)
        is_extended = "/" in name
        if not is_extended and not _NATIVE_RESOURCE.fullmatch(name):
            raise ValueError(
                f"{name!r} is not a resource: use cpu, memory, pods, ephemeral-storage,"
                " hugepages-SIZE or a name such as nvidia.com/gpu"
            )
        amount = parse_quantity(text)
        is_counted = is_extended or name == "pods"
        if is_counted and amount != int(amount):
            raise ValueError(f"{name} must be a whole number")


def _is_subdomain(name: str) -> bool:
    return len(name) <= _MAX_SUBDOMAIN_LENGTH and bool(_SUBDOMAIN.fullmatch(name))
