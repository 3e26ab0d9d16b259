"""The main program of a node's container, in place of kind's entry point and systemd.

It starts containerd, imports the images that came with the node, and keeps a kubelet running once
kubeadm has written its configuration. It ends with the container, so it stops nothing itself.
"""

import os
import shlex
import subprocess
import time
import uuid
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_KUBELET_CGROUP = "kubelet"  # the cgroupRoot that kind configures
_SETTINGS = Path("/kind/settings")
_KUBELET_CONFIG = Path("/var/lib/kubelet/config.yaml")
_KUBEADM_FLAGS = Path("/var/lib/kubelet/kubeadm-flags.env")
_LINE_THAT_KIND_WAITS_FOR = "Reached target Multi-User System"


def _run(*command):
    subprocess.run(command, check=True)


def _protect_the_machine():
    """Locks the kernel's global settings, and shows the kubelet the values that it wants there."""
    _run("mount", "-o", "remount,bind,ro", "/sys")
    for name in ("fs", "kernel", "vm"):
        _run("mount", "--bind", "-o", "ro", f"/proc/sys/{name}", f"/proc/sys/{name}")
    for file in filter(Path.is_file, _SETTINGS.rglob("*")):
        _run("mount", "--bind", file, "/proc/sys" / file.relative_to(_SETTINGS))
    Path("/dev/kmsg").symlink_to("null")


def _make_v1_cgroups():
    for hierarchy in _CGROUPS.iterdir():
        (hierarchy / _KUBELET_CGROUP).mkdir(exist_ok=True)
    for name in ("cpuset.cpus", "cpuset.mems"):
        inherited = (_CGROUPS / "cpuset" / name).read_text()
        (_CGROUPS / "cpuset" / _KUBELET_CGROUP / name).write_text(inherited)


def _make_v2_cgroups():
    """Moves our processes aside, since only a cgroup without any can pass on its controllers."""
    (_CGROUPS / "init").mkdir()
    for pid in (os.getppid(), os.getpid()):
        (_CGROUPS / "init/cgroup.procs").write_text(str(pid))
    (_CGROUPS / _KUBELET_CGROUP).mkdir()
    for directory in (_CGROUPS, _CGROUPS / _KUBELET_CGROUP):
        for controller in (directory / "cgroup.controllers").read_text().split():
            (directory / "cgroup.subtree_control").write_text(f"+{controller}")


def _run_kubelet():
    (assignment,) = shlex.split(_KUBEADM_FLAGS.read_text())
    kubeadm_flags = assignment.partition("=")[2].split()
    command = [
        "kubelet",
        *kubeadm_flags,
        f"--config={_KUBELET_CONFIG}",
        "--kubeconfig=/etc/kubernetes/kubelet.conf",
        "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf",
        "--cgroup-driver=cgroupfs",
        "--oom-score-adj=0",
        "--protect-kernel-defaults",
    ]
    with Path("/var/log/kubelet.log").open("ab") as log:
        subprocess.run(command, stdout=log, stderr=log)


def main():
    _protect_the_machine()
    _run("mount", "--make-rshared", "/")
    if (_CGROUPS / "cgroup.controllers").exists():
        _make_v2_cgroups()
    else:
        _make_v1_cgroups()
    Path("/etc/machine-id").write_text(uuid.uuid4().hex)
    print(_LINE_THAT_KIND_WAITS_FOR, flush=True)

    with Path("/var/log/containerd.log").open("ab") as log:
        subprocess.Popen(["containerd"], stdout=log, stderr=log)
    _run(
        "ctr", "--connect-timeout=1m", "--namespace=k8s.io", "images", "import", "/kind/images.tar"
    )
    while True:
        if _KUBELET_CONFIG.exists() and _KUBEADM_FLAGS.exists():
            _run_kubelet()
        time.sleep(0.5)


if __name__ == "__main__":
    main()
