"""Variables whose values are in a file of an emptyDir, by `fileKeyRef`. This blocks.

An init container writes such a file, so it can be read only here, just before a container starts.
Until then the variable has a placeholder, which `$(VAR)` may have copied into other values.
An earlier value of the same variable is kept under the name of that placeholder.

A file has a line `NAME='VALUE'` for each variable. A value may span lines and has no escapes. Blank
lines and comments are allowed. A pod's containers can write anything there, so no link is followed.
"""

import os
import re
import stat
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from vknode.contract.pod import Container
from vknode.contract.state import RetryLater
from vknode.podspec.expansion import file_placeholder

_SIZE_LIMIT = 2**20
_ENTRY = re.compile(
    r"""[ \t]*
    (?:
        (?P<name>[^=\s\#][^=\n]*) (?<![ \t]) =
        (?: '(?P<value>[^']*)' | (?=[ \t]) )    # a blank in place of a value means an empty one
        (?: [ \t]+ | (?=\n) )
    )?
    (?: \#[^\n]* )?                             # a comment
    \n""",
    re.VERBOSE,
)


def with_file_variables(container: Container, root_of: Callable[[str], Path]) -> Container:
    """Return a container with its placeholders replaced. `root_of` finds a volume by its name.

    Raises RetryLater if a file or a key is missing and not optional, or if a file is malformed.
    """
    for position, variable in enumerate(container.manifest.get("env", ())):
        selector = variable.get("valueFrom", {}).get("fileKeyRef")
        if selector:
            value = _value_of(selector, root_of(selector["volumeName"]))
            container = _filled_in(container, variable["name"], file_placeholder(position), value)
    return container


def _filled_in(container: Container, name: str, placeholder: str, value: str | None) -> Container:
    variables = dict(container.env)
    earlier_value = variables.pop(placeholder, None)
    if value is None:
        value = earlier_value
    if not value and any(placeholder in mount.sub_path for mount in container.mounts):
        raise _config_error(f"a subPathExpr has no value for {name}")
    if value is None:
        if variables.get(name) == placeholder:
            del variables[name]
        value = f"$({name})"  # a reference to an unknown variable stays as it was written

    def filled(text: str) -> str:
        return text.replace(placeholder, value)

    return replace(
        container,
        env={key: filled(text) for key, text in variables.items()},
        command=tuple(map(filled, container.command)),
        args=tuple(map(filled, container.args)),
        mounts=[replace(mount, sub_path=filled(mount.sub_path)) for mount in container.mounts],
    )


def _value_of(selector: Mapping[str, Any], root: Path) -> str | None:
    is_optional = selector.get("optional", False)
    where = f"the file {selector['path']} of volume {selector['volumeName']}"
    try:
        value = _find(_read(root, PurePosixPath(selector["path"])), selector["key"])
    except FileNotFoundError:
        if is_optional:
            return None
        raise _config_error(f"{where} does not exist") from None
    except OSError as error:
        raise _config_error(f"{where} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise _config_error(f"{where} {error}") from error
    if value is None and not is_optional:
        raise _config_error(f"{where} has no key {selector['key']!r}")
    return value


def _read(root: Path, path: PurePosixPath) -> str:
    if ".." in path.parts or path.is_absolute():
        raise ValueError("is outside the volume")
    with ExitStack() as opened:
        descriptor = os.open(root, os.O_RDONLY)
        opened.callback(os.close, descriptor)
        for part in path.parts:
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            descriptor = os.open(part, flags, dir_fd=descriptor)
            opened.callback(os.close, descriptor)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise ValueError("is not a plain file")
        data = os.read(descriptor, _SIZE_LIMIT + 1)
    if len(data) > _SIZE_LIMIT:
        raise ValueError("is larger than 1 MiB")
    return data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def _find(text: str, key: str) -> str | None:
    """Return the first value of a key. Raises ValueError for a bad line before that."""
    text += "\n"
    position = 0
    while position < len(text):
        entry = _ENTRY.match(text, position)
        if not entry:
            line_number = text.count("\n", 0, position) + 1
            raise ValueError(f"must have NAME='VALUE', with single quotes, in line {line_number}")
        if entry["name"] == key:
            return entry["value"] or ""
        position = entry.end()
    return None


def _config_error(message: str) -> RetryLater:
    return RetryLater(message, reason="CreateContainerConfigError")
