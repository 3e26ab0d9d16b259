"""Names, addresses and paths inside a lab. They are the same in every lab."""

from pathlib import Path

from tests.support.lab import supervisor

NODE = "n1"
NODE_IP = "10.77.0.1"  # cluster DNS listens here too
POD_CIDR = "10.88.0.0/16"
REGISTRY = "localhost:5000"
PRIVATE_REGISTRY = "localhost:5001"
PRIVATE_LOGIN = "reader:secret"
CGROUP = "/vknode-lab"
MAX_PODS = 110

ROOT = supervisor.DIRECTORY
LOGS = supervisor.LOGS
"""Outlives the lab. It holds each program's log, the job and the results."""
HOST_PATHS = ROOT / "host"
SECCOMP_PROFILES = ROOT / "kubelet/seccomp"
ETCD = Path("/opt/lab/etcd")
"""A gRPC server, at this path both on the node and in its image."""
