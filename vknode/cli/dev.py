"""`vknode dev`, which runs a whole cluster on this machine.

It starts a control plane, and then the agent and the add-ons of `dev/session.py`. Given a command
after `--`, it runs that against the cluster and exits with its code. Otherwise it prints how to
reach the cluster, and waits for a signal. `dev_command.py` and `dev_background.py` have the details
of a command, and of `--detach` and `--stop`.
"""

import os
import shlex
import signal
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from vknode.cli import dev_background
from vknode.cli.dev_command import GRACE, UserCommand, has_terminal
from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals, start_logging
from vknode.concurrency.wind_down import run_with_wind_down
from vknode.dev.control_plane.plane import ControlPlane
from vknode.dev.settings import CLEAR_DEADLINE, DevSettings
from vknode.errors import ConfigError

if TYPE_CHECKING:
    from vknode.dev.blueprint import Blueprint

SUMMARY = "Start a local control plane with a node on it; run a command there, if given."
_ABOUT = f"""{SUMMARY}

Examples:
  vknode dev --nodes 3
  vknode dev --provider process -- kubectl get nodes
  exports=$(vknode dev --cluster-dir .cluster --detach) && eval "$exports"
  vknode dev --cluster-dir .cluster --stop"""
_UNUSED_SETTINGS = ("kubeconfig", "context")
# These settings have other defaults than under `vknode run`, so their help differs too.
_OWN_HELP = {
    "provider": "The back end, as a name or module:Class. Default: mock.",
    "state_dir": "Where the provider keeps state. Unset: in the cluster's directory.",
    "register_with_taints": "Taints of a new Node. Unset: none.",
    "kubelet_port": "The port for kubectl logs, exec and top. Unset: a free one.",
    "metrics_addr": "Where to serve /healthz, /readyz and /metrics, or off. Unset: a free port.",
}

_MOST_NODES_LISTED = 10
_NODES_LISTED_OF_MANY = 5


def main(arguments: Sequence[str]) -> int:
    """Run a cluster with the flags before any `--`, and return the exit code."""
    flags, command = _split_off_command(arguments)
    ready_pipe = dev_background.take_ready_pipe()
    code_on_signal = INTERRUPTED if command else 0
    signals = Signals(code_on_signal, clean_up=CLEAR_DEADLINE)
    parser = FlagParser("dev", _ABOUT, DevSettings, without=_UNUSED_SETTINGS, help_for=_OWN_HELP)
    parser.usage = "%(prog)s [flags] [-- COMMAND ...]"
    given = DevSettings(**parser.read(flags))
    if command and (given.detach or given.stop):
        raise ConfigError("--detach and --stop: cannot go with a command")
    if given.detach or given.stop:
        signals.code = INTERRUPTED  # since the command has not done its job then
    if given.stop and given.cluster_dir:
        dev_background.stop_cluster(given.cluster_dir)
        return 0
    if given.detach and ready_pipe is None:
        return dev_background.start_detached(flags)

    settings = given.with_defaults(quiet=bool(command) or given.detach)
    start_logging(settings, DevSettings, parser.ignored)
    return _run_cluster(settings, signals, command, ready_pipe)


def _run_cluster(
    settings: DevSettings, signals: Signals, command: Sequence[str], ready_pipe: int | None
) -> int:
    from vknode.dev.blueprint import make_blueprint  # not needed for help or a bad flag

    blueprint = make_blueprint(None, settings)
    plane = ControlPlane._for_session(blueprint, partial(import_module, "vknode.dev.session"))
    with plane:
        if settings.cluster_dir:
            dev_background.hold_pid_file(plane._directory)
        if not command:
            return signals.run(partial(_serve_forever, blueprint, plane, ready_pipe))
        user_command = UserCommand(command)
        signals.drain = GRACE
        serve = partial(_serve_command, blueprint, plane, user_command, signals)
        return signals.run(serve, user_command.hurry)


def _split_off_command(arguments: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return our own flags, and the user's command that follows `--`, which may be empty."""
    if "--" not in arguments:
        return arguments, ()
    separator = arguments.index("--")
    return arguments[:separator], arguments[separator + 1 :]


async def _serve_forever(
    blueprint: "Blueprint", plane: ControlPlane, ready_pipe: int | None
) -> None:
    from vknode.dev.session import session

    async with session(blueprint, plane):
        exports = _exports(plane, _link_kubectl(plane))
        if ready_pipe is None:
            await _print_instructions(plane, exports, kept=bool(blueprint.settings.cluster_dir))
        else:
            print(*exports, sep="\n")  # and nothing else, so that a shell can `eval` it
            dev_background.go_into_background(ready_pipe, plane._directory)
        await anyio.sleep_forever()


async def _serve_command(
    blueprint: "Blueprint", plane: ControlPlane, command: UserCommand, signals: Signals
) -> int:
    """Run the command in the cluster. After a signal, the cluster outlasts the command."""
    from vknode.dev.session import session

    code = 0

    async def serve() -> None:
        nonlocal code
        async with session(blueprint, plane):
            variables = {
                "KUBECONFIG": str(plane.kubeconfig),
                "KUBECACHEDIR": str(plane._directory / "kubectl"),
                "PATH": os.pathsep.join([str(_link_kubectl(plane)), *os.get_exec_path()]),
            }
            code = await command.run(variables)
            until_done.cancel()
            await anyio.sleep_forever()

    async def stop_command() -> None:
        if signals.first is not None:
            await command.stop(is_interrupted=signals.first == signal.SIGINT and has_terminal())

    with anyio.CancelScope() as until_done:
        await run_with_wind_down(serve, stop_command)
    return code


def _link_kubectl(plane: ControlPlane) -> Path:
    """Return a directory for PATH that has only kubectl, and so shadows no other program."""
    tools = plane._directory / "bin"
    tools.mkdir(exist_ok=True)
    link = tools / "kubectl"
    link.unlink(missing_ok=True)
    link.symlink_to(plane.bin_dir / "kubectl")
    return tools


def _exports(plane: ControlPlane, tools: Path) -> list[str]:
    return [
        f"export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}",
        f'export PATH={shlex.quote(str(tools))}:"$PATH"',
    ]


async def _print_instructions(plane: ControlPlane, exports: list[str], *, kept: bool) -> None:
    table = await anyio.to_thread.run_sync(plane.kubectl, "get", "nodes")
    fate = "keeps" if kept else "removes"
    print(
        f"\n{_shortened(table)}\nIn another terminal:\n\n"
        f"  {exports[0]}\n"
        f"  {exports[1]}\n"
        "  kubectl create deployment web --image=nginx --replicas=3\n"
        "  kubectl get pods -o wide\n\n"
        f"Ctrl-C stops the cluster and {fate} it.",
        flush=True,
    )


def _shortened(table: str) -> str:
    """Return kubectl's table of nodes, or only its beginning if it is long."""
    lines = table.splitlines(keepends=True)
    node_count = len(lines) - 1  # the first line is the heading
    if node_count <= _MOST_NODES_LISTED:
        return table
    beginning = "".join(lines[: 1 + _NODES_LISTED_OF_MANY])
    return f"{beginning}… {node_count} nodes in all\n"
