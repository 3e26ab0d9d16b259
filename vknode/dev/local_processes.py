"""The `process` provider as `dev` uses it: on its own, and for the real containers of the mock.

Kubernetes accepts no loopback address as an endpoint, and without endpoints the API server calls no
aggregated API and proxies to no Service. So a pod on a node at loopback publishes a made-up
address, at which nothing answers. `router.py` leads connections from there to the pod.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vknode.contract.context import Context
from vknode.contract.pod import Pod
from vknode.contract.run import Run
from vknode.contract.state import Sandbox
from vknode.providers.mock.config import BENCHMARK_NETWORK
from vknode.providers.mock.nodes import AddressPool
from vknode.providers.process import ProcessProvider
from vknode.system.addresses import is_loopback

_IDENTITY_FIELDS = (
    "runAsUser",
    "runAsGroup",
    "runAsNonRoot",
    "fsGroup",
    "supplementalGroups",
    "supplementalGroupsPolicy",
)


class _AddressedProcesses(ProcessProvider):
    """A published address says nothing about the network of this provider's pods."""

    def _has_own_network(self, manifest: Mapping[str, Any]) -> bool:
        return super()._has_own_network({**manifest, "status": {}})


class LoopbackProcesses(_AddressedProcesses):
    """This is `--provider process` on a node whose only address is loopback."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._addresses = AddressPool(BENCHMARK_NETWORK)

    async def open_sandbox(self, run: Run) -> Sandbox:
        sandbox = await super().open_sandbox(run)
        if not run.manifest or run.manifest["spec"].get("hostNetwork"):
            return sandbox
        earlier = run.manifest["status"].get("podIP")
        if earlier and is_loopback(earlier):
            earlier = None
        return replace(sandbox, _published=(self._addresses.take(run.key, earlier),))

    async def close_sandbox(self, run: Run) -> None:
        await super().close_sandbox(run)
        self._addresses.release(run.key)


class LocalBuilds(_AddressedProcesses):
    """This runs a command of the user's in place of a container's own.

    The command runs as the user, in the directory where `dev` was started. What a manifest says of
    users and of the working directory is about its image, and so is left out.
    """

    def __init__(self, context: Context, tools: Sequence[Path]) -> None:
        super().__init__(context)
        self._tools = tools
        self._directory = str(Path.cwd())

    def with_commands(
        self, manifest: Mapping[str, Any], commands: Mapping[str, Sequence[str]]
    ) -> dict[str, Any]:
        """Return a pod with only the containers that have a command, each as it is to run."""
        spec = _without_identity(manifest["spec"])
        for kind in ("initContainers", "containers", "ephemeralContainers"):
            spec[kind] = [
                self._container_spec(container, commands[container["name"]])
                for container in spec.get(kind, ())
                if container["name"] in commands
            ]
        return {**manifest, "spec": spec}

    def with_command(self, pod: Pod, name: str, command: Sequence[str]) -> Pod:
        """Return a resolved pod with only this container, as it is to run. This blocks."""
        original = pod.container(name)
        program, *arguments = command
        container = replace(
            original,
            command=[self._located(program), *arguments],
            env={"PATH": os.pathsep.join(os.get_exec_path()), **original.env},
            manifest=self._container_spec(original.manifest, command),
        )
        manifest = self.with_commands(pod.manifest, {name: command})
        return replace(pod, init_containers=(), containers=(container,), manifest=manifest)

    def _container_spec(self, spec: Mapping[str, Any], command: Sequence[str]) -> dict[str, Any]:
        return _without_identity(spec) | {"command": list(command), "workingDir": self._directory}

    def _located(self, program: str) -> str:
        """Return a program's path. The user's PATH counts for that, even if the pod has its own."""
        expanded = os.path.expanduser(program)  # noqa: PTH111 (it leaves an unknown user alone)
        if os.sep in expanded:
            return str(Path(self._directory, expanded))
        return shutil.which(expanded) or expanded


def _without_identity(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Return the spec of a pod or a container without the users and groups that it asks for."""
    security = spec.get("securityContext", {})
    kept = {key: value for key, value in security.items() if key not in _IDENTITY_FIELDS}
    return {**spec, "securityContext": kept}
