"""A Docker engine of the tests' own, unpacked from Debian 13's packages and not installed."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.engines import Engine, require_root, required, run
from tests.support.lab.docker import search_path

MEMORY_CGROUP = Path("/sys/fs/cgroup/memory")
"""Only version 1 has this mount, and so a way to hide one controller from the engine."""

# A /run of its own keeps it from finding, or replacing, the sockets of the user's Docker.
_ISOLATED = 'mount -t tmpfs tmpfs /run && ip link set lo up && exec dockerd "$@"'


class Dockerd(Engine):
    """For a `with` block. With a `bridge`, all its networks are apart from this machine's."""

    def __init__(self, *, bridge=False, memory_cgroup=True):
        self._bridge = bridge
        self._script = _ISOLATED if memory_cgroup else f"umount {MEMORY_CGROUP} && {_ISOLATED}"

    def __enter__(self):
        require_root()
        required("ip", "iproute2")
        path = search_path()
        self.directory = Path(tempfile.mkdtemp(prefix="dockerd-"))
        self._env = {"PATH": path, "HOME": str(self.directory), "DOCKER_HOST": self.config["host"]}
        (self.directory / "daemon.json").write_text("{}")
        flags = [
            f"--config-file={self.directory}/daemon.json",
            f"--data-root={self.directory}/data",
            f"--exec-root={self.directory}/exec",
            f"--host={self.config['host']}",
            "--default-ulimit=nofile=4096:4096",
            "--iptables=false",
            "--ip-forward=false",
            "--log-level=error",
            *([] if self._bridge else ["--bridge=none"]),
        ]
        unshare = ["unshare", "--mount", *(["--net"] if self._bridge else [])]
        command = [*unshare, "sh", "-c", self._script, "sh", *flags]
        self._server = subprocess.Popen(command, env=self._env)
        try:
            self.wait_listening(self._server)
            self.import_busybox()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, *_):
        try:
            if containers := self("ps", "--all", "--quiet").split():
                self("rm", "--force", *containers)
        finally:
            self._stop()

    def __call__(self, *arguments, **options):
        return run("docker", *arguments, env=self._env, **options)

    def _stop(self):
        self._server.terminate()
        self._server.wait(60)
        shutil.rmtree(self.directory)
