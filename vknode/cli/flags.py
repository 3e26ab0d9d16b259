"""Flags, made from the fields of a settings model."""

import argparse
import difflib
from collections.abc import Collection, Sequence
from typing import Any, NoReturn, get_origin

from vknode.errors import ConfigError
from vknode.settings.model import Settings
from vknode.settings.sources import GO_SPELLINGS, flag


class FlagParser(argparse.ArgumentParser):
    """Gathers the text of each flag that is given. The model converts and checks it."""

    def __init__(
        self, command: str, summary: str, model: type[Settings], without: Collection[str] = ()
    ) -> None:
        super().__init__(
            prog=f"vknode {command}",
            usage="%(prog)s [flags]",
            description=summary,
            epilog="Each flag --some-name is also the variable VKNODE_SOME_NAME, and a key in the"
            " --config file. Flags beat variables, which beat the file.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        without = {*without, "node_groups"}  # too much for a flag
        self._flags = [flag(name) for name in model.model_fields if name not in without]
        for name, field in model.model_fields.items():
            if name in without:
                continue
            options: dict[str, Any] = {"metavar": "VALUE", "help": field.description}
            if field.annotation is bool:
                options |= {"nargs": "?", "const": True, "metavar": "BOOL"}
            elif get_origin(field.annotation) in (dict, tuple):
                options["action"] = "append"
            if field.default and isinstance(field.default, str | int):
                options["help"] += f" Default: {str(field.default).lower()}."
            aliases = [old for old, new in GO_SPELLINGS.items() if new == name and old[0] == "-"]
            self.add_argument(flag(name), *aliases, **options)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_args(arguments)
        if unknown:
            word = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(word.lower(), self._flags, n=1)
            self.error(f"{word}: unknown flag" + "".join(f" (is it {guess}?)" for guess in close))
        return vars(given)

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")
