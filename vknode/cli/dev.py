"""`vknode dev`."""

import os
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals, start_logging
from vknode.errors import FatalError, ungrouped
from vknode.local.binaries import DEFAULT_VERSION
from vknode.local.control_plane import ControlPlane
from vknode.settings.model import Settings, setting
from vknode.settings.types import UserPath

if TYPE_CHECKING:
    from vknode.agent import Agent

SUMMARY = "Start a throwaway control plane with a node on it; run a command there, if given."
_CLEAR_DEADLINE = 15


class DevSettings(Settings):
    kubernetes_version: str = setting(DEFAULT_VERSION, "The version to fetch.")
    bin_dir: UserPath | None = setting(
        None, "A directory with etcd and the Kubernetes programs, to fetch nothing."
    )


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags, command = arguments[:split], arguments[split + 1 :]
    signals = Signals(INTERRUPTED if command else 0, clean_up=_CLEAR_DEADLINE)
    parser = FlagParser("dev", SUMMARY, DevSettings, without=("kubeconfig", "context"))
    parser.usage = "%(prog)s [flags] [-- COMMAND ...]"
    settings = _with_dev_defaults(DevSettings(**parser.read(flags)), quiet=bool(command))
    start_logging(settings, DevSettings)

    from vknode.agent import Agent  # slow, and not needed for help or a bad flag
    from vknode.plan import make_plan, provider_spec

    provider_spec(None, settings)  # fails now, rather than after the control plane has started
    with ControlPlane(
        kubernetes_version=settings.kubernetes_version, bin_dir=settings.bin_dir
    ) as plane:
        overrides = {
            "kubeconfig": plane.kubeconfig,
            "context": None,
            "state_dir": settings.state_dir or plane.kubeconfig.parent / "state",
        }
        agent = Agent(make_plan(None, settings.model_copy(update=overrides)), local=True)
        return signals.run(partial(_session, agent, plane, command))


def _with_dev_defaults(settings: DevSettings, *, quiet: bool) -> DevSettings:
    defaults: dict[str, Any] = {
        "disable_taint": "register_with_taints" not in settings.model_fields_set,
        "metrics_addr": ("127.0.0.1", 0),
        "kubelet_port": 0,
    }
    if quiet:
        defaults |= {"log_level": "warning", "startup_timeout": 120}
    unset = {
        name: value for name, value in defaults.items() if name not in settings.model_fields_set
    }
    return settings.model_copy(update=unset)


async def _session(agent: "Agent", plane: ControlPlane, command: Sequence[str]) -> int:
    # Only kubectl goes on PATH, so that the other programs do not shadow the user's own.
    tools = plane.kubeconfig.parent / "bin"
    tools.mkdir()
    (tools / "kubectl").symlink_to(plane.bin_dir / "kubectl")
    try:
        with ungrouped():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(agent.run)
                await agent.wait_ready()
                if not command:
                    await _print_instructions(plane, tools)
                    await anyio.sleep_forever()
                code = await _run(command, plane.kubeconfig, tools)
                tasks.cancel_scope.cancel()
    finally:
        with anyio.CancelScope(shield=True):
            await agent.end_workloads(_CLEAR_DEADLINE)
    return code


async def _print_instructions(plane: ControlPlane, tools: Path) -> None:
    nodes = await anyio.to_thread.run_sync(plane.kubectl, "get", "nodes")
    if len(rows := nodes.splitlines(keepends=True)) > 11:
        nodes = f"{''.join(rows[:6])}… {len(rows) - 1} nodes in all\n"
    print(
        f"\n{nodes}\nIn another terminal:\n\n"
        f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}\n"
        f'  export PATH={shlex.quote(str(tools))}:"$PATH"\n'
        "  kubectl create deployment web --image=nginx --replicas=3\n"
        "  kubectl get pods -o wide\n\n"
        "Ctrl-C stops the cluster and removes it.",
        flush=True,
    )


async def _run(command: Sequence[str], kubeconfig: Path, tools: Path) -> int:
    variables = {
        "KUBECONFIG": str(kubeconfig),
        "KUBECACHEDIR": str(kubeconfig.parent / "kubectl"),
        "PATH": os.pathsep.join([str(tools), *os.get_exec_path()]),
    }
    try:
        process = await anyio.open_process(
            command, stdin=None, stdout=None, stderr=None, env=os.environ | variables
        )
    except OSError as error:
        raise FatalError(f"cannot run {command[0]!r}: {error.strerror}") from error
    async with process:  # kills it on exit, if it ignores the SIGTERM below
        try:
            code = await process.wait()
        except anyio.get_cancelled_exc_class():
            with anyio.move_on_after(0.5, shield=True):
                if process.returncode is None:
                    process.terminate()
                await process.wait()
            raise
    return code if code >= 0 else 128 - code
