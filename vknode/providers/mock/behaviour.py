"""What a pod is told to simulate, by its annotations and by the rules of the config.

Both have the same keys, which are the fields of `Behaviour`. `script.py` works out what a
behaviour means for one container.
"""

import difflib
import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Any, Literal, Self, TypeGuard

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from vknode.podspec.containers import containers_of
from vknode.podspec.label_selector import LabelSelector
from vknode.podspec.values import parse_duration, parse_quantity
from vknode.providers.mock.kwok import OURS_BY_KWOKS

PREFIX = "mock.vknode/"
_LONGEST_SPAN = 365 * 24 * 3600
_NOT_A_SPAN = "is not a duration such as 500ms or 1m30s, or a range such as 5s..20s"


def _span(value: object) -> tuple[float, float]:
    """Parse `5s` or `5s..20s` into the least and the most seconds."""
    text = "".join(str(value).split())
    first, dots, last = text.partition("..")
    try:
        least = parse_duration(first)
        most = parse_duration(last) if dots else least
    except ValueError:
        raise ValueError(_NOT_A_SPAN) from None
    if not 0 <= least <= most <= _LONGEST_SPAN:
        raise ValueError(_NOT_A_SPAN)
    return least, most


def _share(value: object) -> float:
    """Parse `0.25` or `25%` into a number from 0 to 1."""
    text = str(value).strip()
    whole = 100 if text.endswith("%") else 1
    try:
        share = float(text.removesuffix("%")) / whole
    except ValueError:
        share = math.nan  # which is in no range
    if not 0 <= share <= 1:
        raise ValueError("is not a share such as 0.25 or 25%")
    return share


def _words(value: object) -> list[str]:
    """Parse a list, or a text with commas, into lower-case words."""
    items = value if isinstance(value, list) else str(value).split(",")
    words = [str(item).strip().lower() for item in items]
    return [word for word in words if word]


def _amount(value: object) -> float:
    """Parse a quantity into cores or bytes."""
    try:
        return float(parse_quantity(str(value).strip()))
    except ValueError:
        raise ValueError("is not a quantity such as 250m or 64Mi") from None


def _selector(value: object) -> LabelSelector:
    """Parse a selector as kubectl takes it, or a mapping of labels as a Service has it."""
    if isinstance(value, Mapping):
        value = ",".join(f"{key}={text}" for key, text in value.items())
    return LabelSelector(str(value))


def _command(value: object) -> list[str]:
    """Parse a list of arguments, or a text that is split as a shell would split it."""
    if isinstance(value, list | tuple):
        return [str(argument) for argument in value]
    return shlex.split(str(value or ""))


Span = Annotated[tuple[float, float], BeforeValidator(_span)]
Amount = Annotated[float, BeforeValidator(_amount)]
Trimmed = BeforeValidator(lambda value: str(value).strip())
Switch = Annotated[bool, Trimmed]
Names = Annotated[frozenset[str], BeforeValidator(_words)]
ProbeNames = frozenset[Literal["startup", "readiness", "liveness"]]


class AnnotationModel(BaseModel):
    """This is a base for models whose keys are spelled as annotations are, in any letter case."""

    model_config = ConfigDict(
        frozen=True,
        alias_generator=lambda name: name.replace("_", "-"),
        arbitrary_types_allowed=True,
        coerce_numbers_to_str=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: object) -> object:
        """Spell each key as its alias does, and refuse one that is unknown or repeated."""
        if not isinstance(given, Mapping):
            return given
        known = [str(field.alias) for field in cls.model_fields.values()]
        values = {}
        for key, value in given.items():
            name = str(key).lower().replace("_", "-")
            if name in values:
                raise ValueError(f"{key}: it is given twice")
            if name not in known:
                raise ValueError(f"{key}: there is no such key{_guess(name, known)}")
            if value is not None or name == "run":  # a key with no value is as good as none
                values[name] = value
        return values


class Behaviour(AnnotationModel):
    """A behaviour says how a container is to start, run, fail and stop."""

    containers: Names = frozenset()
    """The other fields apply to these containers. If it is empty, they apply to the main ones."""
    start_delay: Span = (0, 0)
    run_for: Span | None = None
    stop_delay: Span = (0, 0)
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    oom_kill: Switch = False
    failure_rate: Annotated[float, BeforeValidator(_share)] | None = None
    crashes: Annotated[int, Field(ge=0)] | None = None
    pull_error: str = ""
    failing_probes: Annotated[ProbeNames, BeforeValidator(_words)] = frozenset()
    cpu: Amount | None = None
    memory: Amount | None = None
    log: str | None = None
    ignore_missing: Switch = False


class Rule(Behaviour):
    """A rule of the config gives a behaviour to every pod that it matches."""

    namespace: Annotated[str, Trimmed] = ""
    selector: Annotated[LabelSelector, BeforeValidator(_selector)] = LabelSelector("")
    image: Annotated[str, Trimmed] = ""
    """With this glob, the rule is for the containers of any kind whose image matches."""
    run: Annotated[tuple[str, ...], BeforeValidator(_command)] = ()
    """The containers run this command for real. `dev/real_pods.py` does that."""

    @model_validator(mode="after")
    def _may_run(self, info: ValidationInfo) -> Self:
        if not self.run:
            return self
        if not (info.context and info.context["under_dev"]):
            raise ValueError("run: only `vknode dev` runs a command by a rule")
        if not (self.image or self.containers or "selector" in self.model_fields_set):
            raise ValueError("run: add `image`, `selector` or `containers`, to say what runs it")
        return self

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        in_namespace = self.namespace in ("", metadata["namespace"])
        return in_namespace and self.selector.matches(metadata.get("labels", {}))

    def takes_image(self, image: str) -> bool:
        return not self.image or _image_matches(image, self.image)

    def picks(self, manifest: Mapping[str, Any], container: Mapping[str, Any]) -> bool:
        """Say whether the rule, taken alone, is for this container of a pod that it matches."""
        if not self.image:
            return _is_meant(manifest, container, self.containers)
        is_named = not self.containers or container["name"] in self.containers
        return is_named and self.takes_image(container["image"])


PLAIN = Behaviour()
"""A container that is told nothing gets this very object, so that `is` can tell it cheaply."""
_KEYS = frozenset(Behaviour.model_fields)


def behaviour_of(manifest: Mapping[str, Any], rules: Sequence[Rule], name: str) -> Behaviour:
    """Return a container's behaviour, or raise ValueError if an annotation of its pod is bad.

    For each key, a later rule beats an earlier one, and an annotation beats every rule. That goes
    for `containers` too, except that a rule with an `image` picks its containers by itself.
    """
    sources: list[Behaviour] = [rule for rule in rules if rule.matches(manifest["metadata"])]
    annotations = annotations_for_mock(manifest)
    if annotations:
        annotated = _parsed(annotations)
        _check_containers(manifest, annotated.containers)
        sources.append(annotated)
    if not sources:
        return PLAIN

    names: frozenset[str] = frozenset()
    for source in sources:
        if "containers" in source.model_fields_set and not _has_image(source):
            names = source.containers
    container = next(spec for spec in containers_of(manifest) if spec["name"] == name)
    given = {}
    for source in sources:
        if _has_image(source):
            applies = source.picks(manifest, container)
        else:
            applies = _is_meant(manifest, container, names)
        if applies:
            for key in source.model_fields_set & _KEYS:
                given[key] = getattr(source, key)
    if not given:
        return PLAIN
    return PLAIN.model_copy(update=given)


def commands_of(manifest: Mapping[str, Any], rules: Sequence[Rule]) -> dict[str, tuple[str, ...]]:
    """Return the command of each container that runs for real, by name. No annotation has a say."""
    commands = {}
    for rule in rules:
        if "run" not in rule.model_fields_set or not rule.matches(manifest["metadata"]):
            continue
        for container in containers_of(manifest):
            if rule.picks(manifest, container):
                commands[container["name"]] = rule.run
    return {name: command for name, command in commands.items() if command}


def _has_image(source: Behaviour) -> TypeGuard[Rule]:
    return isinstance(source, Rule) and bool(source.image)


def _is_meant(
    manifest: Mapping[str, Any], container: Mapping[str, Any], names: frozenset[str]
) -> bool:
    """Say whether a container has one of these names or, if there are none, is a main one."""
    if names:
        return container["name"] in names
    return any(spec["name"] == container["name"] for spec in manifest["spec"]["containers"])


def _image_matches(image: str, glob: str) -> bool:
    """Say whether a glob matches an image as the pod spells it, or with the tag that it implies."""
    _, _, last_part = image.rpartition("/")
    if ":" not in last_part and fnmatchcase(f"{image}:latest", glob):
        return True
    return fnmatchcase(image, glob)


def annotations_for_mock(obj: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Return the mock's annotations on a pod or a Node, without the prefix of their keys."""
    annotations = obj["metadata"].get("annotations")
    if not annotations:
        return ()
    found = {ours: annotations[key] for key, ours in OURS_BY_KWOKS.items() if key in annotations}
    for key, text in annotations.items():
        if key.lower().startswith(PREFIX):
            found[key[len(PREFIX) :]] = text
    return tuple(found.items())


def explained(error: ValidationError) -> str:
    """Describe the first problem that validation has found, in terms of annotations."""
    problem = error.errors()[0]
    complaint = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:  # it is about a key, which the complaint names
        return PREFIX + complaint
    key = problem["loc"][0]
    return f"{PREFIX}{key}: {problem['input']!r:.100} {complaint}"


@lru_cache(maxsize=256)  # the pods of a workload have the same annotations
def _parsed(annotations: tuple[tuple[str, str], ...]) -> Behaviour:
    for key, _ in annotations:
        if key.lower() in Rule.model_fields.keys() - _KEYS:
            raise ValueError(f"{PREFIX}{key}: only a rule of the config can have this key")
    try:
        return Behaviour.model_validate(dict(annotations))
    except ValidationError as error:
        raise ValueError(explained(error)) from None


def _check_containers(manifest: Mapping[str, Any], names: frozenset[str]) -> None:
    """Raise ValueError unless the pod has a container of each name."""
    if not names:
        return
    unknown = names - {container["name"] for container in containers_of(manifest)}
    if unknown:
        raise ValueError(f"{PREFIX}containers: the pod has no container {min(unknown)!r}")


def _guess(name: str, known: Collection[str]) -> str:
    """Suggest the known key that is most like a misspelled one, if any is close."""
    close = difflib.get_close_matches(name, known, n=1)
    return f" (is it {close[0]}?)" if close else ""
