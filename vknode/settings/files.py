"""Reading a configuration file, and reporting what is wrong with its contents."""

import difflib
import json
import reprlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from vknode.errors import ConfigError
from vknode.yaml_loader import Loader

_SIZE_LIMIT = 1024 * 1024
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxother, _BRIEF.maxlevel = 100, 100, 2


class _Loader(Loader):
    """Leaves scalars as they were typed, for a model to convert: the label `1.10` is not 1.1."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = (key for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        _without_repeats([(key.value, None) for key in keys])
        return super().construct_mapping(node, deep)


_Loader.keep_as_typed("bool", "int", "float")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def read_mapping(path: Path, flag: str) -> dict[str, Any]:
    """The keys of a YAML or JSON file that have a value. An empty file has none."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_SIZE_LIMIT + 1)
        if len(data) > _SIZE_LIMIT:
            raise ValueError("larger than 1 MiB")
        if path.suffix.lower() == ".json" and data.strip():  # YAML lacks some of JSON's escapes
            content = json.loads(data, object_pairs_hook=_without_repeats)
        else:
            content = yaml.load(data, _Loader)
        if not isinstance(content, dict | None):
            raise ValueError("must hold keys and values, such as `name: value`")
    except OSError as error:
        raise ConfigError(f"{flag} {path}: {error.strerror}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"{flag} {path}: {' '.join(str(error).split())}") from error
    return {str(key): value for key, value in (content or {}).items() if value is not None}


def config_error(
    error: ValidationError, model: type[BaseModel], name: Callable[[tuple[int | str, ...]], str]
) -> ConfigError:
    """One line per problem: the setting as `name` spells its location, the value and the rule."""
    lines, keys = [], [field.alias or key for key, field in model.model_fields.items()]
    for problem in error.errors():
        location, rule = problem["loc"], problem["msg"].removeprefix("Value error, ")
        given = problem["input"]
        value = f" {_BRIEF.repr(given):.100}" if location and given is not None else ""
        if problem["type"] == "missing":
            value, rule = "", "it is required"
        elif problem["type"] == "extra_forbidden":
            nested = any(isinstance(part, int) for part in location)  # with keys of its own
            close = difflib.get_close_matches(str(location[-1]), [] if nested else keys, n=1)
            guess = "".join(f" (is it {name((key,)).split()[-1]}?)" for key in close)
            value, rule = "", f"there is no such setting{guess}"
        lines.append(f"{name(location)}{value}: {rule}")
    return ConfigError("\n".join(lines))
