"""A control plane as the user has asked for it: kept or not, with their flags."""

import json
import os
from pathlib import Path

import yaml

from vknode.dev.settings import DevSettings
from vknode.errors import ConfigError
from vknode.local.cluster_directory import ClusterDirectory
from vknode.local.control_plane import ControlPlane
from vknode.local.processes import Processes


class DevControlPlane(ControlPlane):
    def __init__(self, settings: DevSettings) -> None:
        self._settings = settings
        self._kept = ClusterDirectory(settings.cluster_dir) if settings.cluster_dir else None
        self._version = settings.kubernetes_version
        record = self._kept.read() if self._kept else None
        if record and "kubernetes_version" not in settings.model_fields_set:
            self._version = record.kubernetes_version or self._version
        super().__init__(kubernetes_version=self._version, bin_dir=settings.bin_dir)

    @property
    def directory(self) -> Path:
        return self._directory

    @property
    def address(self) -> tuple[str, int]:
        return "127.0.0.1", self._port

    def check(self) -> None:
        """Raise FatalError if a component has exited."""
        self._processes.check()

    def _open(self) -> tuple[Processes, int]:
        if not self._kept:
            return super()._open()
        lock = self._kept.lock()
        try:
            port = self._kept.begin_run(None if self._settings.bin_dir else self._version)
            return Processes(self._kept.path, lock), port
        finally:
            os.close(lock)

    def _arguments(self, program: str, flags: dict[str, object]) -> list[str]:
        """A flag of the user's replaces ours of the same name."""
        theirs = [flag for name, flag in self._settings.component_arg if name == program]
        if program == "kube-scheduler":
            theirs = [self._with_kubeconfig(flag, flags["kubeconfig"]) for flag in theirs]
        replaced = {flag.partition("=")[0].lstrip("-").replace("-", "_") for flag in theirs}
        ours = {name: value for name, value in flags.items() if name not in replaced}
        return [*super()._arguments(program, ours), *theirs]

    def _run(self, program: str, **flags: object) -> None:
        if program not in self._settings.disable:
            super()._run(program, **flags)

    def _with_kubeconfig(self, flag: str, kubeconfig: object) -> str:
        """Given a --config, the scheduler looks for its kubeconfig only there."""
        name, _, path = flag.partition("=")
        if name != "--config":
            return flag
        try:
            config = dict(yaml.safe_load(Path(path).expanduser().read_bytes()))
            given = config.get("clientConnection") or {}
            config["clientConnection"] = {"kubeconfig": str(kubeconfig), **given}
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            raise ConfigError(f"--component-arg kube-scheduler={flag}: {error}") from error
        return f"{name}={self._write('kube-scheduler.json', json.dumps(config).encode())}"
