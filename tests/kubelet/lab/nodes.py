"""The lab's one node: a real kubelet on containerd, or vknode with one of its providers."""

import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import psutil

from tests.kubelet.lab import images, layout, programs
from tests.kubelet.lab.cluster import FEATURE_GATES, write
from tests.kubelet.lab.supervisor import cgroups
from tests.support import slurm
from tests.support.api import condition
from tests.support.engines import run
from tests.support.lab import docker
from tests.support.lab.kernel import KUBELET_SETTINGS
from tests.support.space import Space

RESYNC_PERIOD = "10s"
HTTP_CLIENT_DEFAULT_TIMEOUT = 4
"""In seconds. aiohttp's own is five minutes, too long to wait for in order to show it is unused."""

_STORE = "/run/store"
"""For images and containers. It is in memory, since the runtimes wait for the disk at each step."""
_AGENT = f"""
import aiohttp.client
aiohttp.client.DEFAULT_TIMEOUT = aiohttp.ClientTimeout(total={HTTP_CLIENT_DEFAULT_TIMEOUT})
from vknode.cli.main import main
main()
"""
_OPEN_GUARDS = {
    "namespaces": ["*"],
    "allowHostPath": True,
    "allowPrivileged": True,
    "allowHostNamespaces": True,
    "allowedCapabilities": ["ALL"],
}
_CONTAINERD = """
version = 2
root = "{store}"
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_hugetlb_controller = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{root}/cni"
"""


class Node:
    """A subclass starts its container runtime, and gives the command of the node's agent."""

    concurrency = 24
    """How many scenarios run at a time."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._kubeconfig = cluster.control_plane.kubeconfig_for(
            f"system:node:{layout.NODE}", groups=["system:nodes"]
        )
        self._start_runtime()
        self._start_agent(layout.MAX_PODS)

    def restart(self, max_pods=layout.MAX_PODS):
        """Stop the agent and start another. Containers run on."""
        self._cluster.stop("node")
        self._cluster.api.set_condition(f"/api/v1/nodes/{layout.NODE}", "Ready", "Unknown")
        self._start_agent(max_pods)

    def flush_events(self):
        """Return once the Events emitted so far are stored, if there is a way to tell."""

    def _start_agent(self, max_pods):
        def ready():
            node = self._cluster.api.node(layout.NODE)
            return (
                condition(node).get("status") == "True"
                and node["status"]["allocatable"]["pods"] == str(max_pods)
                and not node["spec"].get("taints")
            )

        self._cluster.start("node", *self._command(max_pods))
        self._cluster.wait(ready, "the node to be Ready")

    def _start_runtime(self):
        pass

    def _command(self, max_pods):
        raise NotImplementedError


class Kubelet(Node):
    def __init__(self, cluster):
        super().__init__(cluster)
        self._markers = Space(cluster.api, "markers")
        self._flushing, self._flushed_until = threading.Lock(), 0

    def flush_events(self):
        """It writes Events in order, so this has it refuse a pod and waits for that Event."""
        asked = time.monotonic()
        with self._flushing:
            if self._flushed_until < asked:
                began, name = time.monotonic(), uuid.uuid4().hex
                self._markers.run(name, nodeName=layout.NODE, os={"name": "windows"})
                self._cluster.wait(lambda: self._is_refused(name), "a marker pod's refusal")
                self._markers.delete(name, grace=0)
                self._flushed_until = began

    def _is_refused(self, name):
        phases = [pod["status"]["phase"] for pod in self._cluster.pods.of_pod("markers", name)]
        return phases == ["Failed"] and self._cluster.events.of_pod("markers", name)

    def _start_runtime(self):
        for name, value in KUBELET_SETTINGS.items():
            run("mount", "--bind", write(f"sysctl/{name}", f"{value}\n"), f"/proc/sys/{name}")
        for directory in cgroups():
            directory.mkdir(exist_ok=True)
        bridge = {
            "type": "bridge",
            "isDefaultGateway": True,
            "hairpinMode": True,
            "ipam": {"type": "host-local", "subnet": layout.POD_CIDR},
        }
        ports = {"type": "portmap", "capabilities": {"portMappings": True}}
        write(
            "cni/lab.conflist", {"cniVersion": "0.4.0", "name": "lab", "plugins": [bridge, ports]}
        )
        config = _CONTAINERD.format(
            root=layout.ROOT,
            store=_STORE,
            pause=images.PAUSE,
            plugins=programs.debian() / "usr/lib/cni",
        )
        self._cluster.start("containerd", "containerd", "-c", write("containerd.toml", config))
        self._cluster.wait(Path("/run/containerd/containerd.sock").exists, "containerd's socket")

    def _command(self, max_pods):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "featureGates": FEATURE_GATES,
            "authentication": {"x509": {"clientCAFile": str(self._kubeconfig.with_name("ca.crt"))}},
            "clusterDNS": [layout.NODE_IP],
            "clusterDomain": "cluster.local",
            "maxPods": max_pods,
            "syncFrequency": RESYNC_PERIOD,
            # It shares the machine: it evicts nothing, and keeps to its own cgroup and directory.
            "cgroupRoot": layout.CGROUP,
            "enforceNodeAllocatable": [],
            "evictionHard": {"memory.available": "1Mi"},
            "failSwapOn": False,
            "imageGCHighThresholdPercent": 100,
            "oomScoreAdj": 0,
            "protectKernelDefaults": True,
            "volumePluginDir": str(layout.ROOT / "plugins"),
            # Under load, its rate limits and its watch caches would add Events of their own.
            "configMapAndSecretChangeDetectionStrategy": "Get",
            "eventBurst": 1000,
            "eventRecordQPS": 500,
            "kubeAPIBurst": 1000,
            "kubeAPIQPS": 500,
            "nodeStatusUpdateFrequency": "2s",
            "registryPullQPS": 0,
            "serializeImagePulls": False,
        }
        return [
            "kubelet",
            f"--config={write('kubelet.json', config)}",
            f"--kubeconfig={self._kubeconfig}",
            f"--node-ip={layout.NODE_IP}",
            f"--root-dir={layout.SECCOMP_PROFILES.parent}",
            f"--cert-dir={layout.ROOT / 'pki'}",
            # Its collector runs each minute. If it meets a container between created and started,
            # it removes the one before, and the pod's status then has no lastState.
            "--maximum-dead-containers-per-container=-1",
        ]


class Vknode(Node):
    provider: str

    def _provider_config(self):
        return _OPEN_GUARDS

    def _command(self, max_pods):
        return [
            *(sys.executable, "-c", _AGENT, "run"),
            f"--kubeconfig={self._kubeconfig}",
            f"--node-name={layout.NODE}",
            f"--node-ip={layout.NODE_IP}",
            f"--cluster-dns={layout.NODE_IP}",
            f"--capacity=pods={max_pods}",
            f"--full-resync-period={RESYNC_PERIOD}",
            f"--provider={self.provider}",
            f"--provider-config={write('provider.json', self._provider_config())}",
            f"--state-dir={layout.ROOT / 'state'}",
            "--disable-taint",
        ]


class Process(Vknode):
    provider = "process"


class Mock(Vknode):
    provider = "mock"

    def _provider_config(self):
        memory = f"{psutil.virtual_memory().total // 1024}Ki"
        size = {"cpu": psutil.cpu_count(), "memory": memory}
        return {"strict": True, "podCIDR": layout.POD_CIDR, **size}


class Docker(Vknode):
    provider = "docker"

    def _start_runtime(self):
        self._cluster.start(
            "dockerd",
            *("env", f"PATH={docker.search_path()}"),  # for its own containerd and runc
            "dockerd",
            f"--config-file={write('daemon.json', {})}",
            f"--data-root={_STORE}",
            f"--bip={layout.POD_CIDR.replace('.0/', '.1/')}",
            f"--cgroup-parent={layout.CGROUP}",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            "--default-ulimit=nofile=4096:4096",
            "--log-level=warn",
        )
        self._cluster.wait(
            lambda: subprocess.run(["docker", "version"], capture_output=True).returncode == 0,
            "Docker to answer",
        )

    def _provider_config(self):
        return {
            **_OPEN_GUARDS,
            "pauseImage": images.PAUSE,
            "seccompProfileRoot": str(layout.SECCOMP_PROFILES),
        }


class Slurm(Vknode):
    """With Apptainer. Its node is large enough that no job waits for another."""

    provider, concurrency = "slurm", 14

    def _start_runtime(self):
        self._slurm = slurm.Slurm(cpus=layout.MAX_PODS, address=layout.NODE_IP).__enter__()

    def _provider_config(self):
        return _OPEN_GUARDS | self._slurm.config(layout.ROOT / "work")


NODES = {"kubelet": Kubelet, "docker": Docker, "process": Process, "slurm": Slurm, "mock": Mock}
