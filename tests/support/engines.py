"""What the tests' two container engines have in common."""

import os
import shutil
import socket
import subprocess
import sys

from tests.support.waiting import until

BUSYBOX = "localhost/busybox:1"

# containerd misses a kill that comes before it has begun to watch, and may report the container's
# exit before the kill. So the script waits on both sides of it.
EXCEED_MEMORY = """
exec 2> /dev/null; sleep 3
dd if=/dev/zero of=/dev/null bs=200M; code=$?
sleep 2; exit $code
"""


def required(program, package):
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, f"these tests need {program}: apt-get install {package}"
    return path


def run(*command, **options):
    """A command's output. If it fails, so does the test, with what it said."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "timeout": 600} | options
    done = subprocess.run(command, text=True, **options)
    assert done.returncode == 0, f"{' '.join(map(str, command))}:\n{done.stdout}{done.stderr}"
    return done.stdout


def require_root():
    assert (sys.platform, os.geteuid()) == ("linux", 0), "these tests need root on Linux"


class Engine:
    """Call it with its command's arguments. It serves the Docker API on `socket`."""

    @property
    def socket(self):
        return self.directory / "api.sock"

    @property
    def config(self):
        """For the docker provider."""
        return {"host": f"unix://{self.socket}", "pauseImage": BUSYBOX, "network": "host"}

    def wait_listening(self, server):
        def listening():
            assert server.poll() is None, f"the engine exited with {server.returncode}"
            with socket.socket(socket.AF_UNIX) as client:
                return client.connect_ex(str(self.socket)) == 0

        until(listening, "the engine's socket")

    def import_busybox(self):
        """An image with a shell and the usual commands."""
        root, archive = self.directory / "busybox", self.directory / "busybox.tar"
        (root / "bin").mkdir(parents=True)
        (root / "tmp").mkdir()
        (root / "tmp").chmod(0o1777)
        shutil.copy(required("busybox", "busybox-static"), root / "bin")
        # This fails for a busybox that is not static.
        run(required("chroot", "coreutils"), root, "/bin/busybox", "--install", "-s", "/bin")
        run("tar", "-C", root, "-cf", archive, ".")
        self.import_image(BUSYBOX, archive, 'CMD ["sleep", "3600"]')

    def import_image(self, name, archive, *changes):
        """Make an image of a root file system in a tar file."""
        changes = [
            f"--change={change}" for change in ("ENV PATH=/usr/sbin:/usr/bin:/bin", *changes)
        ]
        self("import", *changes, archive, name)
        return name
