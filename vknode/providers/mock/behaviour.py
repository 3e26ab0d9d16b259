"""What a pod is told to simulate, by its annotations and by the rules of the config."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal

import durationpy
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from vknode.label_selector import LabelSelector
from vknode.values import parse_quantity

PREFIX = "mock.vknode/"
_YEAR = 365 * 24 * 3600


def _seconds(text: str) -> float:
    try:
        return durationpy.from_str(text).total_seconds() if text[-1:].isalpha() else float(text)
    except ValueError:
        return math.nan


def _span(value: object) -> tuple[float, float]:
    least, dots, most = "".join(str(value).lower().split()).partition("..")
    span = _seconds(least), _seconds(most if dots else least)
    if not 0 <= span[0] <= span[1] <= _YEAR:
        raise ValueError("is not a duration such as 500ms or 1m30s, or a range such as 5s..20s")
    return span


def _share(value: object) -> float:
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise ValueError("is not a share such as 0.25 or 25%")
    return share


def _words(value: object) -> list[str]:
    items = value if isinstance(value, list) else str(value).split(",")
    return [word for item in items if (word := str(item).strip().lower())]


def _amount(value: object) -> float:
    try:
        return float(parse_quantity(str(value).strip()))
    except ValueError:
        raise ValueError("is not a quantity such as 250m or 64Mi") from None


def _selector(value: object) -> LabelSelector:
    if isinstance(value, Mapping):  # as a Service has it
        value = ",".join(f"{key}={text}" for key, text in value.items())
    return LabelSelector(str(value))


Span = Annotated[tuple[float, float], BeforeValidator(_span)]
Amount = Annotated[float, BeforeValidator(_amount)]
Trimmed = BeforeValidator(lambda value: str(value).strip())
Switch = Annotated[bool, Trimmed]
Probes = frozenset[Literal["startup", "readiness", "liveness"]]


class Keys(BaseModel):
    """Fields that are spelled as annotations are, in any letter case."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: name.replace("_", "-"),
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        known, values = [str(field.alias) for field in cls.model_fields.values()], {}
        for key, value in given.items():
            if (name := str(key).lower().replace("_", "-")) in values:
                raise ValueError(f"{key}: it is given twice")
            if name not in known:
                raise ValueError(f"{key}: there is no such key{_guess(name, known)}")
            values[name] = value
        return values


class Behaviour(Keys):
    containers: Annotated[frozenset[str], BeforeValidator(_words)] = frozenset()
    start_delay: Span = (0, 0)
    run_for: Span | None = None
    stop_delay: Span = (0, 0)
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    oom_kill: Switch = False
    failure_rate: Annotated[float, BeforeValidator(_share)] | None = None
    crashes: Annotated[int, Field(ge=0)] | None = None
    pull_error: str = ""
    failing_probes: Annotated[Probes, BeforeValidator(_words)] = frozenset()
    cpu: Amount | None = None
    memory: Amount | None = None
    log: str | None = None


class Rule(Behaviour):
    namespace: Annotated[str, Trimmed] = ""
    selector: Annotated[LabelSelector, BeforeValidator(_selector)] = LabelSelector("")

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        in_namespace = self.namespace in ("", metadata["namespace"])
        return in_namespace and self.selector.matches(metadata.get("labels", {}))


PLAIN = Behaviour()


def behaviour_of(pod: Mapping[str, Any], rules: Sequence[Rule]) -> Behaviour:
    """A later rule beats an earlier one, and annotations beat all. Raises ValueError."""
    sources: list[Behaviour] = [rule for rule in rules if rule.matches(pod["metadata"])]
    if annotations := annotations_for_mock(pod):
        sources.append(_parsed(annotations))
        _check_containers(pod, sources[-1].containers)
    given = {name: getattr(source, name) for source in sources for name in source.model_fields_set}
    return PLAIN.model_copy(update=given) if given else PLAIN


def annotations_for_mock(obj: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    items = (obj["metadata"].get("annotations") or {}).items()
    return tuple(
        (key[len(PREFIX) :], text) for key, text in items if key.lower().startswith(PREFIX)
    )


def explained(error: ValidationError) -> str:
    """Its first problem, in terms of annotations."""
    problem = error.errors()[0]
    rule = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    where = f"{problem['loc'][0]}: {problem['input']!r:.100} " if problem["loc"] else ""
    return PREFIX + where + rule


@lru_cache(maxsize=256)
def _parsed(annotations: tuple[tuple[str, str], ...]) -> Behaviour:
    try:
        return Behaviour.model_validate(dict(annotations))
    except ValidationError as error:
        raise ValueError(explained(error)) from None


def _check_containers(pod: Mapping[str, Any], names: frozenset[str]) -> None:
    specs = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    for name in names - {spec["name"] for spec in specs}:
        raise ValueError(f"{PREFIX}containers: the pod has no container {name!r}")


def _guess(name: str, known: Collection[str]) -> str:
    return "".join(f" (is it {close}?)" for close in difflib.get_close_matches(name, known, n=1))
