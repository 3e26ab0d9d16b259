"""Choosing the command."""

import sys
from importlib.metadata import version
from typing import NoReturn

from vknode.cli import dev, doctor, leader, run
from vknode.cli.process import report
from vknode.errors import ConfigError, FatalError

_COMMANDS = {"run": run, "dev": dev, "doctor": doctor, "leader": leader}


def main() -> NoReturn:
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except FatalError as error:
        sys.exit(report(error))


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case [] | ["-h" | "--help" | "help"]:
            print("vknode makes anything a Kubernetes node.\n\nusage: vknode COMMAND [flags]\n")
            for name, command in _COMMANDS.items():
                print(f"  {name:8}{command.SUMMARY}")
            print("\nFlags alone mean `run`. See `vknode COMMAND --help`, and `vknode --version`.")
            return 0
        case ["--version"]:
            print(f"vknode {version('vknode')}")
            return 0
        case [name, *rest] if name in _COMMANDS:
            return int(_COMMANDS[name].main(rest))
        case [word, *_] if not word.startswith("-"):
            raise ConfigError(f"{word!r} is not a command; there are: {', '.join(_COMMANDS)}")
    return run.main(arguments)
