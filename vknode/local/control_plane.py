"""etcd, API server, controller manager and scheduler, on loopback."""

import base64
import http.client
import json
import os
import ssl
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from typing import Self

from vknode import pki
from vknode.errors import FatalError
from vknode.local.binaries import find_binaries
from vknode.local.ports import reserve_port
from vknode.local.processes import Processes

_START_TIMEOUT = 120
_MASTERS = ("system:masters",)
_LIFETIME = timedelta(days=3650)
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [
        {"level": "None", "users": ["system:apiserver", "control-plane"]},
        {"level": "Metadata"},
    ],
}


class ControlPlane:
    """A throwaway cluster with no nodes, which runs for the length of a `with` block.

    It uses the Node and RBAC authorizers and NodeRestriction, as real clusters do. The programs
    come from `bin_dir`, or are fetched once. Raises FatalError if it cannot start.
    """

    bin_dir: Path
    """The directory that holds `kubectl`."""

    def __init__(
        self, *, kubernetes_version: str | None = None, bin_dir: Path | None = None
    ) -> None:
        self.bin_dir = find_binaries(kubernetes_version, bin_dir)

    def __enter__(self) -> Self:
        self._processes, self._port = self._open()
        self._directory = self._processes.directory
        try:
            self._start()
        except BaseException:
            self._processes.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._processes.close()

    @property
    def kubeconfig(self) -> Path:
        """An administrator's kubeconfig."""
        return self._directory / "kubeconfig"

    def kubeconfig_for(self, user: str, *, groups: Sequence[str] = ()) -> Path:
        """A kubeconfig for another identity, such as `system:node:NAME` in `system:nodes`."""
        return self._write_kubeconfig(f"kubeconfig-{os.urandom(4).hex()}", user, groups)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        """Run kubectl as the administrator and return its output. Raises RuntimeError."""
        cache = f"--cache-dir={self._directory / 'kubectl'}"
        done = subprocess.run(
            [self.bin_dir / "kubectl", f"--kubeconfig={self.kubeconfig}", cache, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
        )
        if done.returncode:
            raise RuntimeError(f"kubectl {' '.join(arguments)}: {done.stderr.strip()}")
        return done.stdout

    def stop_api_server(self) -> None:
        """Kill the API server. What it stored stays."""
        self._processes.kill("kube-apiserver")

    def start_api_server(self) -> None:
        """Start the API server again, and return once it is ready."""
        self._run(
            "kube-apiserver",
            etcd_servers=f"https://127.0.0.1:{self._etcd_port}",
            etcd_cafile=self._directory / "etcd.crt",
            etcd_certfile=self._directory / "etcd.crt",
            etcd_keyfile=self._directory / "etcd.key",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self._port,
            endpoint_reconciler_type="none",
            authorization_mode="Node,RBAC",
            enable_admission_plugins="NodeRestriction",
            allow_privileged="true",
            service_cluster_ip_range="10.96.0.0/16",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file=self._directory / "tokens.key",
            service_account_signing_key_file=self._directory / "tokens.key",
            client_ca_file=self._directory / "ca.crt",
            tls_cert_file=self._directory / "server.crt",
            tls_private_key_file=self._directory / "server.key",
            kubelet_client_certificate=self._directory / "client.crt",
            kubelet_client_key=self._directory / "client.key",
            kubelet_preferred_address_types="InternalIP",
            requestheader_client_ca_file=self._directory / "front-proxy.crt",
            requestheader_username_headers="X-Remote-User",
            requestheader_group_headers="X-Remote-Group",
            requestheader_extra_headers_prefix="X-Remote-Extra-",
            proxy_client_cert_file=self._directory / "front-proxy.crt",
            proxy_client_key_file=self._directory / "front-proxy.key",
            audit_policy_file=self._write("audit.json", json.dumps(_AUDIT_POLICY).encode()),
            audit_log_path=self._directory / "audit.log",
            audit_log_maxsize=500,
            audit_log_maxbackup=1,
        )
        self._wait_for("/readyz", "kube-apiserver")

    def _open(self) -> tuple[Processes, int]:
        """With their directory, and the API server's port."""
        return Processes(), reserve_port()

    def _start(self) -> None:
        self._etcd_port, peer_port = reserve_port(), reserve_port()
        self._write_keys()
        if not self.kubeconfig.exists():
            self._write_kubeconfig(self.kubeconfig.name, "admin", _MASTERS)
        # etcd asks for a certificate too, or any user of this machine would own the cluster.
        client, peer = (f"https://127.0.0.1:{port}" for port in (self._etcd_port, peer_port))
        tls = {
            "cert_file": self._directory / "etcd.crt",
            "key_file": self._directory / "etcd.key",
            "trusted_ca_file": self._directory / "etcd.crt",
            "client_cert_auth": "true",
        }
        self._run(
            "etcd",
            data_dir=self._directory / "etcd",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
            **tls,
            **{f"peer_{flag}": value for flag, value in tls.items()},
        )
        self.start_api_server()
        common = {
            "kubeconfig": self._write_kubeconfig(
                "control-plane.kubeconfig", "control-plane", _MASTERS
            ),
            "leader_elect": "false",
            "secure_port": 0,
            "kube_api_qps": 1000,
            "kube_api_burst": 2000,
        }
        self._run("kube-scheduler", **common)
        self._run(
            "kube-controller-manager",
            **common,
            root_ca_file=self._directory / "ca.crt",
            service_account_private_key_file=self._directory / "tokens.key",
            cluster_signing_cert_file=self._directory / "ca.crt",
            cluster_signing_key_file=self._directory / "ca.key",
            flex_volume_plugin_dir=self._directory / "plugins",
        )
        self._wait_for("/api/v1/namespaces/kube-node-lease", "kube-apiserver")
        for made in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            self._wait_for(f"/api/v1/namespaces/default/{made}", "kube-controller-manager")

    def _write_keys(self) -> None:
        ca = self._ca = self._self_signed("ca", "vknode-dev")
        for name in ("etcd", "front-proxy", "tokens"):
            self._self_signed(name, name)
        self._write_pair("server", pki.issue("kube-apiserver", issuer=ca, addresses=["127.0.0.1"]))
        self._write_pair("client", pki.issue("control-plane", issuer=ca, groups=_MASTERS))

    def _self_signed(self, name: str, subject: str) -> pki.KeyPair:
        """That of an earlier run, if there is one."""
        key, certificate = (self._directory / f"{name}.{kind}" for kind in ("key", "crt"))
        if not certificate.exists():
            self._write_pair(name, pki.issue(subject, addresses=["127.0.0.1"], lifetime=_LIFETIME))
        try:
            return pki.load(key.read_bytes(), certificate.read_bytes())
        except (OSError, ValueError) as error:
            raise FatalError(f"cannot read {key} and its certificate: {error}") from error

    def _write_pair(self, name: str, pair: pki.KeyPair) -> None:
        self._write(f"{name}.key", pair.key_pem)
        self._write(f"{name}.crt", pair.certificate_pem)

    def _write_kubeconfig(self, name: str, user: str, groups: Sequence[str]) -> Path:
        pair = pki.issue(user, issuer=self._ca, groups=groups, lifetime=_LIFETIME)
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority-data": _encoded(self._ca.certificate_pem),
        }
        credentials = {
            "client-certificate-data": _encoded(pair.certificate_pem),
            "client-key-data": _encoded(pair.key_pem),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "vknode-dev",
            "contexts": [{"name": "vknode-dev", "context": {"cluster": "dev", "user": user}}],
            "clusters": [{"name": "dev", "cluster": cluster}],
            "users": [{"name": user, "user": credentials}],
        }
        return self._write(name, json.dumps(config).encode())

    def _write(self, name: str, content: bytes) -> Path:
        path = self._directory / name
        path.touch(mode=0o600)
        path.write_bytes(content)
        return path

    def _run(self, program: str, **flags: object) -> None:
        self._processes.start(self.bin_dir / program, self._arguments(program, flags))

    def _arguments(self, program: str, flags: dict[str, object]) -> list[str]:
        return [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]

    def _wait_for(self, path: str, program: str) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(self._directory / "ca.crt")
        tls.load_cert_chain(self._directory / "client.crt", self._directory / "client.key")
        deadline = time.monotonic() + _START_TIMEOUT
        while time.monotonic() < deadline:
            self._processes.check()
            server = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=5, context=tls)
            try:
                with closing(server):
                    server.request("GET", path)
                    if server.getresponse().status == 200:
                        return
            except OSError:
                pass  # not listening yet
            time.sleep(0.1)
        raise FatalError(
            f"{program} is not ready after {_START_TIMEOUT}s:\n" + self._processes.log_tail(program)
        )


def _encoded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
