"""Flags, made from the fields of a settings model."""

import argparse
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, get_origin

from pydantic.fields import FieldInfo

from vknode.cli.topics import TOPICS
from vknode.errors import ConfigError
from vknode.settings.model import Settings
from vknode.settings.sources import GO_SPELLINGS, flag


class FlagParser(argparse.ArgumentParser):
    """Gathers the text of each flag that is given. The model converts and checks it."""

    def __init__(
        self,
        command: str,
        about: str,
        model: type[Settings],
        without: Collection[str] = (),
        help_for: Mapping[str, str] | None = None,
    ) -> None:
        """`about` is shown as it is written. `help_for` replaces the help of some settings."""
        super().__init__(
            prog=f"vknode {command}",
            usage="%(prog)s [flags]",
            description=about,
            epilog="Each flag --some-name is also the variable VKNODE_SOME_NAME, and a key in the\n"
            "--config file. Flags override variables, which override the file.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        fields = {name: field for name, field in model.model_fields.items() if name not in without}
        self._flags: list[str] = []
        for topic, value_names in TOPICS.items():
            group = self.add_argument_group(topic)
            for name in filter(fields.__contains__, value_names):
                aliases = (
                    old for old, new in GO_SPELLINGS.items() if new == name and old[0] == "-"
                )
                options = _options(fields[name])
                options["help"] = (help_for or {}).get(name, options["help"])
                group.add_argument(flag(name), *aliases, metavar=value_names[name], **options)
                self._flags.append(flag(name))

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(word.lower(), self._flags, n=1)
            self.error(f"{word}: unknown flag" + "".join(f" (is it {guess}?)" for guess in close))
        return vars(given)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")


def _options(field: FieldInfo) -> dict[str, Any]:
    options: dict[str, Any] = {"help": field.description}
    if field.annotation is bool:
        options |= {"nargs": "?", "const": True}
    elif get_origin(field.annotation) in (dict, tuple):
        options["action"] = "append"
    if field.default and isinstance(field.default, str | int):
        options["help"] += f" Default: {str(field.default).lower()}."
    return options
