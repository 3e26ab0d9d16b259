"""A cluster with everything but a node: control plane, registries, kube-proxy and CoreDNS.

It runs inside the supervisor's namespaces and ends with them, so it stops nothing itself.
"""

import json
import shutil
import subprocess
import threading
from http.client import HTTPException, HTTPSConnection
from operator import itemgetter

from tests.kubelet.lab import images, layout
from tests.kubelet.lab.registry import serve_registry
from tests.kubelet.lab.watches import Watch
from tests.support.api import Api, tls_of
from tests.support.waiting import until
from vknode.dev.control_plane.certificates import write_pair
from vknode.dev.control_plane.plane import ControlPlane
from vknode.system import pki

FEATURE_GATES = dict.fromkeys(
    (
        "ClusterTrustBundle",
        "ClusterTrustBundleProjection",
        "ContainerRestartRules",
        "EnvFiles",
        "HostnameOverride",
    ),
    True,
)
"""These are on by default in later versions than the lab's."""

_COREFILE = """
cluster.local in-addr.arpa {{
    bind {address}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig {kubeconfig}
        pods insecure
    }}
}}
. {{
    bind {address}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""


class _ReachableControlPlane(ControlPlane):
    """Pods reach this one's API server, through the `kubernetes` Service."""

    def _write_keys(self):
        super()._write_keys()
        addresses = ["127.0.0.1", layout.NODE_IP, "10.96.0.1"]
        pair = pki.issue("kube-apiserver", issuer=self._ca, addresses=addresses)
        write_pair(self._directory, "server", pair)

    def _run(self, program, **flags):
        if program == "kube-apiserver":
            flags = {flag: value for flag, value in flags.items() if not flag.startswith("audit")}
            flags |= {
                "bind_address": "0.0.0.0",
                "advertise_address": layout.NODE_IP,
                "endpoint_reconciler_type": "lease",
                "runtime_config": "certificates.k8s.io/v1beta1=true",
                "feature_gates": ",".join(f"{gate}={on}" for gate, on in FEATURE_GATES.items()),
            }
        super()._run(program, **flags)


class Cluster:
    def __init__(self):
        self._programs = {}
        self.control_plane = _ReachableControlPlane().__enter__()
        self.api = Api(self.control_plane.kubeconfig)
        self._tls, self._local = tls_of(self.control_plane.kubeconfig), threading.local()
        self.pods = Watch(self.api.port, self._tls, "pods", itemgetter("metadata"))
        self.events = Watch(self.api.port, self._tls, "events", itemgetter("involvedObject"))
        self.extra_images = {}
        catalogue = images.catalogue()
        serve_registry(layout.REGISTRY, lambda name: self.extra_images.get(name) or catalogue(name))
        serve_registry(layout.PRIVATE_REGISTRY, catalogue, layout.PRIVATE_LOGIN)
        layout.ETCD.parent.mkdir(exist_ok=True)
        shutil.copy(self.control_plane.bin_dir / "etcd", layout.ETCD)

        kubeconfig = self.control_plane.kubeconfig
        self.start(
            "kube-proxy",
            "kube-proxy",
            f"--kubeconfig={kubeconfig}",
            f"--cluster-cidr={layout.POD_CIDR}",
            "--conntrack-max-per-core=0",  # the limit is the whole machine's
            "--oom-score-adj=0",
        )
        corefile = _COREFILE.format(address=layout.NODE_IP, kubeconfig=kubeconfig)
        self.start("coredns", "coredns", "-conf", write("Corefile", corefile))

    def read_text(self, path):
        """The API server's answer, or None unless it is 200."""
        if not hasattr(self._local, "server"):
            self._local.server = HTTPSConnection(
                "127.0.0.1", self.api.port, context=self._tls, timeout=60
            )
        try:
            self._local.server.request("GET", path)
            response = self._local.server.getresponse()
            text = response.read().decode(errors="replace")
        except (OSError, HTTPException):  # such as a connection that was closed while idle
            self._local.server.close()
            return None
        return text if response.status == 200 else None

    def start(self, name, *command):
        with (layout.LOGS / f"{name}.log").open("ab") as log:
            self._programs[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def stop(self, name):
        program = self._programs.pop(name)
        program.terminate()
        program.wait(60)

    def wait(self, condition, what, timeout=120):
        """Like `until`, but it fails at once if one of the lab's programs has exited."""

        def checked():
            for name, program in list(self._programs.items()):
                if program.poll() is not None:
                    log = (layout.LOGS / f"{name}.log").read_text(errors="replace")
                    raise AssertionError(f"{name} exited with {program.returncode}:\n{log[-2000:]}")
            return condition()

        return until(checked, what, timeout)


def write(name, content):
    """Write text, or anything else as JSON, in the lab's directory."""
    path = layout.ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path
