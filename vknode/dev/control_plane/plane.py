"""The local control plane: etcd, API server, controller manager and scheduler, on loopback.

The four components are child processes. All that they need and write is in one directory: keys,
kubeconfigs, etcd's data and logs. That directory is temporary, unless `--cluster-dir` keeps it.

Making a `ControlPlane` only finds the programs. Entering it takes the directory, writes the keys,
starts the components in order, and waits until a pod could be created. Leaving it kills them.
Everything here blocks. `dev/session.py` then puts an agent and the add-ons on the running plane.
"""

import http.client
import json
import os
import ssl
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vknode.dev.control_plane import certificates, flags
from vknode.dev.control_plane.binaries import choose_version, find_binaries, minor_version
from vknode.dev.control_plane.cluster_directory import ClusterDirectory
from vknode.dev.control_plane.ports import LOOPBACK, https_url, reserve_port
from vknode.dev.control_plane.processes import Processes
from vknode.errors import FatalError

if TYPE_CHECKING:  # pydantic is too slow an import for every run of pytest
    from vknode.dev.blueprint import Blueprint

MADE_BY_CONTROLLERS = (
    "/api/v1/namespaces/default/serviceaccounts/default",
    "/api/v1/namespaces/default/configmaps/kube-root-ca.crt",
)
"""A pod in `default` cannot do without these, so the cluster is usable only once they exist."""
START_TIMEOUT = 120
_REQUEST_TIMEOUT = 5
_POLL_INTERVAL = 0.05
_KUBECTL_TIMEOUT = 300


class ControlPlane:
    """This is a cluster with no nodes, which runs for the length of a `with` block.

    It uses the Node and RBAC authorizers and NodeRestriction, as real clusters do. The programs
    come from `bin_dir`, or are fetched once. Raises FatalError if it cannot start.
    """

    # This class is public, so what only the rest of vknode may use has an underscore as well.

    bin_dir: Path
    """This is the directory that holds `kubectl`."""

    def __init__(
        self, *, kubernetes_version: str | None = None, bin_dir: Path | None = None
    ) -> None:
        # A user's own programs may be of any version.
        self._version = None if bin_dir else choose_version(kubernetes_version)
        self.bin_dir = find_binaries(self._version, bin_dir)
        self._kept: ClusterDirectory | None = None
        self._user_flags: Sequence[tuple[str, str]] = ()
        self._disabled: Collection[str] = ()
        self._is_for_session = False
        self._has_policies = False
        self._cluster_domain = "cluster.local"
        self._while_starting: Callable[[], object] = lambda: None
        """This is called while the API server starts, which takes seconds."""

    @classmethod
    def _for_session(
        cls, blueprint: "Blueprint", while_starting: Callable[[], object] = lambda: None
    ) -> Self:
        """Make the control plane of `vknode dev`, which may be kept and have the user's flags.

        Entering it starts no controller, and its API server reaches the cluster only through
        `_egress_socket`. The session sees to both.
        """
        settings = blueprint.settings
        kept = None
        version = settings.kubernetes_version
        if settings.cluster_dir:
            kept = ClusterDirectory(settings.cluster_dir)
            earlier = kept.read()
            if earlier and not version:
                version = earlier.kubernetes_version

        plane = cls(kubernetes_version=version, bin_dir=settings.bin_dir)
        plane._kept = kept
        plane._while_starting = while_starting
        plane._user_flags = settings.component_arg
        plane._disabled = settings.disable
        plane._is_for_session = True
        plane._has_policies = blueprint.passes_over
        plane._cluster_domain = settings.cluster_domain
        return plane

    # Starting and stopping

    def __enter__(self) -> Self:
        with _explaining_os_errors():
            if self._kept:
                self._take_kept_directory(self._kept)
            else:
                self._take_temporary_directory()
            try:
                self._start_components()
            except BaseException:
                self._processes.close()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    def _take_temporary_directory(self) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="vknode-"))
        self._directory = self._scratch
        self._processes = Processes(self._directory, self._scratch)
        self._port = reserve_port()

    def _take_kept_directory(self, kept: ClusterDirectory) -> None:
        self._directory = kept.path
        lock = kept.lock()
        try:
            self._port = kept.begin_run(self._version)
            # A socket's path must be short, and that of the user's directory may not be.
            self._scratch = Path(tempfile.mkdtemp(prefix="vknode-"))
            self._processes = Processes(self._directory, self._scratch, lock=lock)
        finally:
            os.close(lock)  # `Processes` holds it from here on, until the components are dead

    def _start_components(self) -> None:
        self._write_keys()
        self._start_etcd()
        self.start_api_server()
        self._wait_for("/api/v1/namespaces/kube-node-lease", "kube-apiserver")
        if not self._is_for_session:
            self._start_controllers()
            self._wait_for_controllers()

    def _write_keys(self) -> None:
        address = flags.api_service_address(self._flags_of_user("kube-apiserver"))
        self._ca = certificates.write_keys(self._directory, address, self._cluster_domain)
        if not self.kubeconfig.exists():  # that of a kept cluster never changes
            self._write_kubeconfig(self.kubeconfig.name, "admin", certificates.MASTERS)

    def _start_etcd(self) -> None:
        self._etcd_port = reserve_port()
        peer_port = reserve_port()
        self._run("etcd", **flags.of_etcd(self._directory, self._etcd_port, peer_port))

    def start_api_server(self) -> None:
        """Start the API server again after `stop_api_server`, and return once it is ready."""
        audit_policy = self._directory / "audit.json"
        certificates.write_private(audit_policy, json.dumps(flags.AUDIT_POLICY).encode())
        own_flags = flags.of_api_server(self._directory, self._port, self._etcd_port, audit_policy)
        if self._is_for_session:
            egress = self._directory / "egress.json"
            config = flags.egress_config(self._egress_socket)
            certificates.write_private(egress, json.dumps(config).encode())
            own_flags["egress_selector_config_file"] = egress
        if self._has_policies:
            own_flags |= flags.for_mutating_policies(minor_version(self._version, self.bin_dir))
        self._run("kube-apiserver", **own_flags)
        self._while_starting()
        self._wait_for("/readyz", "kube-apiserver")

    def stop_api_server(self) -> None:
        """Kill the API server. What it stored stays."""
        self._processes.kill("kube-apiserver")

    def _start_controllers(self) -> None:
        with _explaining_os_errors():
            kubeconfig = self._write_kubeconfig(
                "control-plane.kubeconfig", certificates.CONTROL_PLANE_USER, certificates.MASTERS
            )
            self._run("kube-scheduler", **flags.of_scheduler(kubeconfig))
            manager_flags = flags.of_controller_manager(self._directory, kubeconfig)
            self._run("kube-controller-manager", **manager_flags)

    def _wait_for_controllers(self) -> None:
        for path in MADE_BY_CONTROLLERS:
            self._wait_for(path, "kube-controller-manager")

    # Using the running cluster

    @property
    def kubeconfig(self) -> Path:
        """Return the path of an administrator's kubeconfig."""
        return self._directory / "kubeconfig"

    def kubeconfig_for(self, user: str, *, groups: Sequence[str] = ()) -> Path:
        """Write a kubeconfig for another identity, such as `system:node:NAME` in `system:nodes`."""
        return self._write_kubeconfig(f"kubeconfig-{os.urandom(4).hex()}", user, groups)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl as the administrator and return its output. Raises RuntimeError."""
        cache = f"--cache-dir={self._directory / 'kubectl'}"
        done = subprocess.run(
            [self.bin_dir / "kubectl", f"--kubeconfig={self.kubeconfig}", cache, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=_KUBECTL_TIMEOUT,
        )
        if done.returncode:
            raise RuntimeError(f"kubectl {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout

    @property
    def _address(self) -> tuple[str, int]:
        """Return the host and port of the API server."""
        return LOOPBACK, self._port

    @property
    def _egress_socket(self) -> Path:
        """Return where the API server of a session asks for its connections into the cluster."""
        return self._scratch / "egress"

    def _check(self) -> None:
        """Raise FatalError if a component has exited, and keep the logs within their bound."""
        self._processes.check()

    # What the steps above have in common

    def _write_kubeconfig(self, name: str, user: str, groups: Sequence[str]) -> Path:
        path = self._directory / name
        # Kept clusters are named after their directories, so that kubeconfigs can be merged.
        cluster = f"vknode-{self._directory.name}" if self._kept else "vknode-dev"
        certificates.write_kubeconfig(path, cluster, https_url(self._port), self._ca, user, groups)
        return path

    def _flags_of_user(self, program: str) -> list[str]:
        return [flag for component, flag in self._user_flags if component == program]

    def _run(self, program: str, **own_flags: object) -> None:
        """Start a component with our flags and the user's, unless the user has disabled it."""
        if program in self._disabled:
            return
        user_flags = self._flags_of_user(program)
        if program == "kube-scheduler":
            kubeconfig = str(own_flags["kubeconfig"])
            user_flags = flags.with_scheduler_kubeconfig(user_flags, kubeconfig, self._directory)
        self._processes.start(self.bin_dir / program, flags.command_line(own_flags, user_flags))

    def _wait_for(self, path: str, program: str) -> None:
        """Wait until the API server answers a GET of `path`, which is up to `program`."""
        tls = certificates.client_context(self._directory)
        deadline = time.monotonic() + START_TIMEOUT
        while time.monotonic() < deadline:
            self._check()
            if self._answers(path, tls):
                return
            time.sleep(_POLL_INTERVAL)
        raise self._not_ready(program)

    def _not_ready(self, program: str) -> FatalError:
        log_tail = self._processes.log_tail(program)
        return FatalError(f"{program} is not ready after {START_TIMEOUT}s:\n{log_tail}")

    def _answers(self, path: str, tls: ssl.SSLContext) -> bool:
        connection = http.client.HTTPSConnection(
            LOOPBACK, self._port, timeout=_REQUEST_TIMEOUT, context=tls
        )
        try:
            with closing(connection):
                connection.request("GET", path)
                return connection.getresponse().status == HTTPStatus.OK
        except OSError:
            return False  # it is not listening yet


@contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Turn a failure of this machine, such as a full disk, into a FatalError."""
    try:
        yield
    except OSError as error:
        raise FatalError(f"cannot start the control plane: {error}") from error
