"""`vknode dev`."""

import os
import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

import anyio

from vknode.cli.flags import FlagParser
from vknode.cli.process import INTERRUPTED, Signals, start_logging
from vknode.dev.control_plane import DevControlPlane
from vknode.dev.settings import CLEAR_DEADLINE, DevSettings
from vknode.errors import FatalError

SUMMARY = "Start a local control plane with a node on it; run a command there, if given."
_ABOUT = f"""{SUMMARY}

Examples:
  vknode dev --nodes 3
  vknode dev --provider process -- kubectl get nodes"""
_OWN_DEFAULTS = {
    "provider": "The back end, as a name or module:Class. Default: mock.",
    "state_dir": "Where the provider keeps state. Unset: in the cluster's directory.",
    "register_with_taints": "Taints of a new Node. Unset: none.",
    "kubelet_port": "The port for kubectl logs, exec and top. Unset: a free one.",
    "metrics_addr": "Where to serve /healthz, /readyz and /metrics, or off. Unset: a free port.",
}


def main(arguments: Sequence[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    flags, command = arguments[:split], arguments[split + 1 :]
    signals = Signals(INTERRUPTED if command else 0, clean_up=CLEAR_DEADLINE)
    parser = FlagParser("dev", _ABOUT, DevSettings, ("kubeconfig", "context"), _OWN_DEFAULTS)
    parser.usage = "%(prog)s [flags] [-- COMMAND ...]"
    settings = DevSettings(**parser.read(flags)).with_defaults(quiet=bool(command))
    start_logging(settings, DevSettings)

    from vknode.providers.loading import provider_spec  # not needed for help or a bad flag

    provider_spec(None, settings)  # fails now, rather than after the control plane has started
    plane = DevControlPlane(settings)
    with ThreadPoolExecutor() as meanwhile:
        meanwhile.submit(import_module, "vknode.dev.session")  # as slow as a fifth of the start
        with plane:
            return signals.run(partial(_serve, settings, plane, command))


async def _serve(settings: DevSettings, plane: DevControlPlane, command: Sequence[str]) -> int:
    from vknode.dev.session import session

    async with session(None, settings, plane):
        tools = _link_kubectl(plane)
        if not command:
            await _print_instructions(plane, tools, kept=bool(settings.cluster_dir))
            await anyio.sleep_forever()
        return await _run(command, plane.kubeconfig, tools)


def _link_kubectl(plane: DevControlPlane) -> Path:
    """Only kubectl goes on PATH, so that the other programs do not shadow the user's own."""
    link = plane.directory / "bin" / "kubectl"
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(plane.bin_dir / "kubectl")
    return link.parent


async def _print_instructions(plane: DevControlPlane, tools: Path, *, kept: bool) -> None:
    nodes = await anyio.to_thread.run_sync(plane.kubectl, "get", "nodes")
    if len(rows := nodes.splitlines(keepends=True)) > 11:
        nodes = f"{''.join(rows[:6])}… {len(rows) - 1} nodes in all\n"
    print(
        f"\n{nodes}\nIn another terminal:\n\n"
        f"  export KUBECONFIG={shlex.quote(str(plane.kubeconfig))}\n"
        f'  export PATH={shlex.quote(str(tools))}:"$PATH"\n'
        "  kubectl create deployment web --image=nginx --replicas=3\n"
        "  kubectl get pods -o wide\n\n"
        f"Ctrl-C stops the cluster and {'keeps' if kept else 'removes'} it.",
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
