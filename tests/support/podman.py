"""A podman of the tests' own, which shares no image, container or socket with the user's."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.engines import Engine, require_root, run
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.system import pki

_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
netns = "none"

[engine]
cgroup_manager = "cgroupfs"
conmon_path = ["{prefix}/bin/conmon"]
events_logger = "file"
helper_binaries_dir = ["{prefix}/lib/podman"]
image_copy_tmp_dir = "{directory}"
lock_type = "file"
runtime = "runc"  # crun refuses hybrid cgroups
tmp_dir = "{directory}/tmp"

[engine.runtimes]
runc = ["{prefix}/bin/runc"]

[network]
network_config_dir = "{directory}/networks"
"""


class Podman(Engine):
    """For a `with` block. Containers get no network."""

    def __enter__(self):
        require_root()
        prefix = tool_dir("podman", "runc").parent
        self.directory = Path(tempfile.mkdtemp(prefix="podman-"))  # short, since it holds sockets
        conf = self.directory / "containers.conf"
        conf.write_text(_CONTAINERS_CONF.format(prefix=prefix, directory=self.directory))
        self._env = os.environ | {
            "CONTAINERS_CONF_OVERRIDE": str(conf),
            "TMPDIR": str(self.directory),
        }
        # It trusts no registry but a test's own, which has this certificate.
        pair = pki.issue("registry", addresses=["127.0.0.1"])
        self.registry_pem = self.directory / "pem"
        self.registry_pem.write_bytes(pair.certificate_pem + pair.key_pem)
        self._env |= {"SSL_CERT_FILE": str(self.registry_pem), "SSL_CERT_DIR": "/nonexistent"}
        self._env["HOME"] = str(self.directory)
        (own := self.directory / ".config/containers").mkdir(parents=True)
        shutil.copy(prefix / "etc/containers/policy.json", own)
        self._env["PATH"] = f"{prefix}/bin:{os.environ['PATH']}"
        self._command = [
            prefix / "bin/podman",
            "--remote=false",
            f"--root={self.directory}/root",
            f"--runroot={self.directory}/run",
        ]
        self.import_busybox()
        service = [*self._command, "system", "service", "--time=0", f"unix://{self.socket}"]
        self._server = subprocess.Popen(service, env=self._env)
        self.wait_listening(self._server)
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
        try:
            self("rm", "--all", "--force", "--depend", "--time=0")
        finally:
            until(lambda: not self._kill_monitors(), "podman's monitors to end")
            for mount in self._mounts():
                run("umount", mount)
            shutil.rmtree(self.directory)

    def __call__(self, *arguments, **options):
        return run(*self._command, *arguments, env=self._env, **options)

    def build(self, name, context, *arguments):
        self("build", "--pull=never", f"--tag={name}", *arguments, context)
        return name

    def _kill_monitors(self):
        """Kill the daemons that name our directory: the monitor of an exec lingers for minutes."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):  # it has just ended
                ours = f"{self.directory}/".encode() in (process / "cmdline").read_bytes()
                if ours and (process / "comm").read_text().strip() in ("conmon", "podman"):
                    os.kill(int(process.name), signal.SIGKILL)
                    found.append(process.name)
        return found

    def _mounts(self):
        """Those in our directory, innermost first."""
        points = (line.split()[1] for line in Path("/proc/mounts").read_text().splitlines())
        return sorted(
            (point for point in points if point.startswith(f"{self.directory}/")), reverse=True
        )
