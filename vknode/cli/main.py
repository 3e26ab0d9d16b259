"""The entry point, which chooses a command and turns its outcome into an exit code.

Each command is a module with a `SUMMARY` and a `main`. The simplest to read is `run.py`.
"""

import sys
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from vknode.cli import run
from vknode.cli.process import report
from vknode.errors import ConfigError, FatalError

_COMMANDS = {
    "run": "vknode.cli.run",
    "dev": "vknode.cli.dev",
    "doctor": "vknode.cli.doctor.command",
    "leader": "vknode.cli.leader",
}
"""Only the module of the chosen command is imported."""


def main() -> NoReturn:
    """Run the command that the process's arguments name, and exit with its code."""
    try:
        code = _dispatch(sys.argv[1:])
    except FatalError as error:
        code = report(error)
    sys.exit(code)


def _dispatch(arguments: list[str]) -> int:
    match arguments:
        case [] | ["-h" | "--help" | "help"]:
            _print_help()
            return 0
        case ["--version" | "version"]:
            print(f"vknode {version('vknode')}")
            return 0
        case [name, *rest] if name in _COMMANDS:
            return int(import_module(_COMMANDS[name]).main(rest))
        case ["/virtual-kubelet", *rest]:  # that project's sample pod names its program in `args`
            return run.main(rest)
        case [word, *_] if not word.startswith("-"):
            raise ConfigError(f"{word!r} is not a command; there are: {', '.join(_COMMANDS)}")
        case _:
            return run.main(arguments)


def _print_help() -> None:
    print("vknode makes anything a Kubernetes node.\n\nusage: vknode COMMAND [flags]\n")
    for name, module in _COMMANDS.items():
        print(f"  {name:8}{import_module(module).SUMMARY}")
    print("\nFlags alone mean `run`. See `vknode COMMAND --help`, and `vknode --version`.")
