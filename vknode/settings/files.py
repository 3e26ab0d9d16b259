"""Reading a configuration file, and reporting what is wrong with its contents.

Both `--config` and `--provider-config` go through here. `read_mapping` gives a file's keys, a
pydantic model checks them, and `config_error` turns the model's complaints into lines for the
user. A file may hold anything, so its size and the size of the report are both bounded.
"""

import difflib
import json
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vknode.errors import ConfigError
from vknode.system.yaml_loader import BoundedLoader

Location: TypeAlias = tuple[int | str, ...]
"""This is the path to a value in a model, as keys and list indices."""

_SIZE_LIMIT = 1024 * 1024
_KWOK_OBJECT = re.compile(rb"""apiVersion["']?: *["']?[a-z.]*kwok\.x-k8s\.io/""")
_PROBLEMS_SHOWN = 10
_LONGEST_LINE = 1000
_LONGEST_VALUE = 100

# A plain `repr` would spell out all of a huge value before it could be cut short.
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _LONGEST_VALUE
_BRIEF.maxother = _LONGEST_VALUE
_BRIEF.maxlevel = 2


class _Loader(BoundedLoader):
    """This loader refuses a repeated key, and leaves scalars as they were typed.

    It is the model that converts them, so that the label `1.10` does not become 1.1.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        refuse_repeats(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


_Loader.keep_as_typed("bool", "int", "float")


def read_mapping(path: Path, flag: str) -> dict[str, Any]:
    """Return those keys of a YAML or JSON file that have a value. An empty file has none.

    Raises ConfigError, which names the file by the `flag` that gave it.
    """
    try:
        content = _parse(path)
    except OSError as error:
        raise ConfigError(f"{flag} {path}: {error.strerror}") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        on_one_line = " ".join(str(error).split())
        raise ConfigError(f"{flag} {path}: {on_one_line}") from error
    return {str(key): value for key, value in content.items() if value is not None}


def refuse_repeats(names: Iterable[str]) -> None:
    """Raise ValueError if any name is given more than once."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice")


def _parse(path: Path) -> dict[Any, Any]:
    with path.expanduser().open("rb") as file:
        data = file.read(_SIZE_LIMIT + 1)
    if len(data) > _SIZE_LIMIT:
        raise ValueError("larger than 1 MiB")

    if _KWOK_OBJECT.search(data):
        raise ValueError(
            'this is a file for KWOK, such as a Stage. See "Coming from KWOK" in docs/simulating.md'
        )
    if path.suffix.lower() == ".json" and data.strip():  # YAML lacks some of JSON's escapes
        content = json.loads(data, object_pairs_hook=_json_object)
    else:
        content = yaml.load(data, _Loader)

    if content is None:
        return {}
    if not isinstance(content, dict):
        raise ValueError("must hold keys and values, such as `name: value`")
    return content


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    refuse_repeats(key for key, _ in pairs)
    return dict(pairs)


def config_error(
    error: ValidationError, model: type[BaseModel], name: Callable[[Location], str]
) -> ConfigError:
    """Return an error with a line for each of the first problems that a model has found.

    A line has the setting, as `name` spells its location, then the value, and then the rule.
    """
    problems = error.errors(include_url=False, include_context=False)
    lines = []
    for problem in problems[:_PROBLEMS_SHOWN]:
        line = _describe(problem, model, name)
        lines.append(line[:_LONGEST_LINE])
    if len(problems) > _PROBLEMS_SHOWN:
        lines.append(f"and {len(problems) - _PROBLEMS_SHOWN} more problems")
    return ConfigError("\n".join(lines))


def _describe(
    problem: ErrorDetails, model: type[BaseModel], name: Callable[[Location], str]
) -> str:
    location = problem["loc"]
    setting = name(location)
    if problem["type"] == "missing":
        return f"{setting}: it is required"
    if problem["type"] == "extra_forbidden":
        return f"{setting}: there is no such setting{_guess(location, model, name)}"

    rule = problem["msg"].removeprefix("Value error, ")
    given = problem["input"]
    if not location or given is None:  # with no location, the input is the whole configuration
        return f"{setting}: {rule}"
    value = _BRIEF.repr(given)[:_LONGEST_VALUE]
    return f"{setting} {value}: {rule}"


def _guess(location: Location, model: type[BaseModel], name: Callable[[Location], str]) -> str:
    """Return a question that names the setting closest to an unknown key, if one is close."""
    in_a_list = any(isinstance(part, int) for part in location)
    if in_a_list:
        return ""  # an item has keys of its own, which are not the model's
    known_keys = [field.alias or key for key, field in model.model_fields.items()]
    close = difflib.get_close_matches(str(location[-1]), known_keys, n=1)
    if not close:
        return ""
    # The key is the last word, since `name` may put the file's flag and path before it.
    words = name((close[0],)).split()
    return f" (is it {words[-1]}?)"
