"""A current Docker, with buildx, on what looks to its clients like a machine of their own.

The engine runs in a lab with no way out, and commands enter the lab to use it. Unlike
`tests.support.dockerd` it may run privileged containers, such as kind's nodes. Those inherit only
harmless devices, and every cgroup that they can see lies below one that belongs to the lab. Each
gets a /proc/sys of its own, though, which it must lock if its programs would write there.
"""

import os
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.engines import required, run
from tests.support.lab import debian, kernel, supervisor
from tests.support.tools import tool_dir
from tests.support.waiting import until

_PACKAGES = ("catatonit", "containerd", "docker-buildx", "docker-cli", "docker.io")
_CGROUPS = Path("/sys/fs/cgroup")
_SET_UP_DONE = "set-up-done"

_SET_UP = """
hostname docker-lab
echo '127.0.0.1 localhost docker-lab' > /etc/hosts
echo 'nameserver 127.0.0.1' > /etc/resolv.conf

# Docker creates the missing source of a bind mount, such as /lib/modules.
overlay /usr/lib

# Docker would raise the limits on keys for the whole machine.
for settings in fs kernel vm; do
    mount --bind -o ro /proc/sys/$settings /proc/sys/$settings
done

mkdir /run/dev
mount -t tmpfs -o mode=755 tmpfs /run/dev
cp -a /dev/full /dev/null /dev/random /dev/tty /dev/urandom /dev/zero /run/dev
cp -a /dev/fd /dev/stdin /dev/stdout /dev/stderr /run/dev
mkdir /run/dev/pts /run/dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /run/dev/pts
ln -s pts/ptmx /run/dev/ptmx
mount --move /run/dev /dev

echo '{{}}' > /run/daemon.json
mkdir -p /run/tmp/.docker
ln -s {packages}/usr/libexec/docker/cli-plugins /run/tmp/.docker/cli-plugins
touch {done}
"""
# Images and containers are kept in memory, since the runtimes wait for the disk at each step.
_DOCKERD = """
exec dockerd --config-file=/run/daemon.json --data-root=/run/store --log-level=warn \
    --exec-opt=native.cgroupdriver=cgroupfs --default-ulimit=nofile=4096:4096
"""
# Under cgroup v2, only a cgroup that has no process of its own can pass on its controllers.
_DELEGATE = f"""
mkdir {_CGROUPS}/engine
echo $$ > {_CGROUPS}/engine/cgroup.procs
for controller in $(cat {_CGROUPS}/cgroup.controllers); do
    echo +$controller > {_CGROUPS}/cgroup.subtree_control
done
"""


class DockerLab:
    """A running lab. Call it with a command to run that command there, and get its output."""

    def __init__(self, lab, init):
        self.cgroups = [Path(directory) for directory in lab.cgroups]
        self._environment = lab.environment
        self._init = init

    def __call__(self, *command, cwd="/", variables=None, **options):
        return run(*self.entering(*command, cwd=cwd, variables=variables), **options)

    def entering(self, *command, cwd="/", variables=None):
        """Returns a command that runs `command` in the lab, with none of the caller's variables."""
        environment = self._environment | (variables or {})
        assignments = [f"{name}={value}" for name, value in environment.items()]
        nsenter = ["nsenter", f"--target={self._init}", *supervisor.NAMESPACES]
        return [*nsenter, "env", "--ignore-environment", f"--chdir={cwd}", *assignments, *command]

    def outside(self, path):
        """Returns the name by which this process reaches a file of the lab."""
        return Path(f"/proc/{self._init}/root{path}")


def search_path():
    """Returns a PATH that leads to Docker's programs, and fetches them if need be."""
    supervisor.check_machine()
    required("nsenter", "util-linux")
    directories = [
        _packages() / "usr/bin",
        _packages() / "usr/sbin",
        tool_dir("runc=1.4"),  # Debian 13's needs a newer C library than Debian 12 has
        os.environ["PATH"],
        "/usr/sbin",
    ]
    return os.pathsep.join(map(str, directories))


@contextmanager
def docker_lab(logs, programs=()):
    """Yields a DockerLab whose PATH begins with the directories `programs`. It logs to `logs`."""
    name = f"vknode-docker-{uuid.uuid4().hex[:8]}"
    cgroups = {hierarchy: _parent_in(hierarchy) / name for hierarchy in _hierarchies()}
    lab = supervisor.Lab(
        name="docker-lab",
        search_path=os.pathsep.join([*map(str, programs), search_path()]),
        set_up=_SET_UP.format(packages=_packages(), done=supervisor.LOGS / _SET_UP_DONE),
        cgroups=[str(directory) for directory in cgroups.values()],
    )
    command = ["sh", "-ec", _join(cgroups), "sh"]
    command += ["unshare", "--cgroup", "sh", "-ec", _mount(cgroups) + _DOCKERD]

    with supervisor.supervised(lab, command, logs) as process:

        def wait(condition, what):
            def checked():
                assert process.poll() is None, f"the lab ended:\n{(logs / 'lab.log').read_text()}"
                return condition()

            until(checked, what, timeout=120)

        # Before this, a command that entered the lab could reach the machine's own Docker.
        wait((logs / _SET_UP_DONE).exists, "the lab's mounts")
        docker = DockerLab(lab, supervisor.first_process(process))
        version = docker.entering("docker", "version")
        wait(lambda: subprocess.run(version, capture_output=True).returncode == 0, "Docker")
        yield docker


def _packages():
    return debian.unpacked("trixie", _PACKAGES)


def _hierarchies():
    """Returns those that Docker uses, which leaves out one of version 2 beside those of 1."""
    mounted = kernel.hierarchies()
    return [hierarchy for hierarchy in mounted if hierarchy.type == "cgroup"] or mounted


def _parent_in(hierarchy):
    """Returns the cgroup for the lab's own to be made in.

    Under version 1 that is ours, so that our limits hold for the lab too. Under version 2 ours
    could pass on no controller, since it has processes.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if set(controllers.split(",")) <= set(hierarchy.options.split(",")):
            return hierarchy.path / path.lstrip("/")
    return hierarchy.path


def _join(cgroups):
    """Returns a script that makes the lab's cgroups, and runs its arguments in them."""
    lines = []
    for hierarchy, directory in cgroups.items():
        lines.append(f"mkdir {directory}")
        if "cpuset" in hierarchy.options.split(","):  # a new one has no CPU and no memory
            lines.append(f"cat {directory}/../cpuset.cpus > {directory}/cpuset.cpus")
            lines.append(f"cat {directory}/../cpuset.mems > {directory}/cpuset.mems")
        lines.append(f"echo $$ > {directory}/cgroup.procs")
    return "\n".join([*lines, 'exec "$@"'])


def _mount(hierarchies):
    """Returns a script that replaces /sys with one that shows only the lab's links and cgroups."""
    lines = [
        "umount --recursive /sys",
        "mount -t sysfs sysfs /sys",
        f"mount -t tmpfs -o mode=755 tmpfs {_CGROUPS}",
    ]
    for hierarchy in hierarchies:
        lines.append(f"mkdir -p {hierarchy.path}")
        lines.append(f"mount -t {hierarchy.type} -o {hierarchy.options} cgroup {hierarchy.path}")
        if hierarchy.type == "cgroup2":
            lines.append(_DELEGATE)
    return "\n".join(lines)
