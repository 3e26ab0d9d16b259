"""A Slurm site like a real one: a login node, two compute nodes and two ordinary users.

The hosts share the user's home and `Site.shared`, and each has a /tmp of its own. Their network has
no route to this machine's, so the only way in is `ssh`, whose ProxyCommand enters the login node.
"""

import os
import shlex
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.engines import require_root, required, run
from tests.support.site import system
from tests.support.site.hosts import Host, workspace
from tests.support.slurm import Cluster
from tests.support.tools import CACHE, tool_dir
from tests.support.waiting import has_ended, until

DEFINE_MODULE = "source /etc/profile.d/modules.sh"
"""Release 0.2.0 needs this line of `setup` before it can load a module."""
NODES = ("c1", "c2")

_ADDRESSES = {"login": "10.99.0.10", "c1": "10.99.0.11", "c2": "10.99.0.12"}
_USUAL_GPU = "a100"
_SLURM = """\
ClusterName=site
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmctldLogFile=/var/log/slurm.log
SlurmdLogFile=/var/log/slurm.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
ReturnToService=2
MessageTimeout=4
KillWait=15
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=2
JobAcctGatherParams=OverMemoryKill
NodeName=c[1-2] CPUs=4 RealMemory=4000 Gres=gpu:{gpu}:1
PartitionName=main Nodes=c[1-2] Default=YES MaxTime=600
PartitionName=gpu Nodes=c[1-2] MaxTime=600
PartitionName=urgent Nodes=c[1-2] PriorityTier=2
"""
_DIRECTORIES = (
    "/etc/slurm",
    "/run/munge",
    "/run/sshd",
    "/var/spool/slurmctld",
    "/var/spool/slurmd",
)
_SSHD = """\
HostKey /etc/ssh/key
UsePAM no
"""
_SSH = """\
Host login
User {user}
IdentityFile {directory}/key
UserKnownHostsFile {directory}/known_hosts
ProxyCommand {enter} socat STDIO TCP:127.0.0.1:22,nodelay
"""
_NVIDIA_SMI = """\
#!/bin/sh
echo "GPU $CUDA_VISIBLE_DEVICES: A100 of {node}"
"""
_DAEMONS = {
    "slurmctld": ["slurmctld"],
    "sshd": ["/usr/sbin/sshd", "-E", "/var/log/sshd.log"],
}


class Site(Cluster):
    """Call it with a command, which root runs on the login node. Enter it to boot the hosts."""

    def __enter__(self):
        require_root()
        required("ssh", "openssh-client")
        with ExitStack() as stack:
            self._workspace = stack.enter_context(workspace())
            self.shared = self._workspace.path / "shared"
            """This directory has the same path on every host as on this machine."""
            self.hosts = {}
            self._boot(stack)
            try:
                self._connect()
                self._add_devices()
                self._start_daemons()
            except Exception as error:
                error.add_note(self.logs())
                raise
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __call__(self, *command, **options):
        return self.login(*command, **options)

    @property
    def login(self):
        return self.hosts["login"]

    @property
    def ssh(self):
        """This is the value of the provider's key `ssh`."""
        return f"-F {self._workspace.path}/ssh_config login"

    def config(self, work_dir):
        """Returns a config for the provider, which every release accepts."""
        return {
            "ssh": self.ssh,
            "workDir": str(work_dir),
            "setup": [DEFINE_MODULE, "module load python apptainer"],
            "pollInterval": "300ms",
        }

    def user_directory(self):
        """Makes a shared directory that belongs to the user."""
        directory = Path(tempfile.mkdtemp(dir=self.shared))
        os.chown(directory, system.UID, system.UID)
        return directory

    def as_user(self, *command):
        """Runs a command on the login node as the ordinary user."""
        return self.login.as_user(system.UID, *command)

    def logins(self):
        """Returns how many SSH connections the login node has accepted so far."""
        return self.login.path("/var/log/sshd.log").read_text().count("Accepted publickey")

    def logs(self):
        """Returns the end of every daemon's log."""
        ends = []
        for host in self.hosts.values():
            for log in host.path("/var/log").glob("*.log"):
                ends.append(f"{log.name} of {host.name}:\n{log.read_text()[-1500:]}")
        return "\n".join(ends)

    @contextmanager
    def without(self, daemon):
        """Stops slurmctld or sshd for a while. The sessions of sshd end too."""
        processes = self.login.processes(daemon, f"{daemon}-session")
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        until(lambda: all(map(has_ended, processes)), f"{daemon} to end")
        try:
            yield
        finally:
            self(*_DAEMONS[daemon])
            self._wait_in_service()

    @contextmanager
    def configured(self, line="", gpu=_USUAL_GPU):
        """Adds a line to slurm.conf for a while, or changes the model of the GPUs."""
        self._reconfigure(line, gpu)
        try:
            yield
        finally:
            self._reconfigure("", _USUAL_GPU)

    @contextmanager
    def partition(self, name, **changed):
        """Changes a partition for a while. Each keyword is a field, with its new and old value."""
        update = ["scontrol", "update", f"PartitionName={name}"]
        self(*update, *(f"{field}={new}" for field, (new, _) in changed.items()))
        try:
            yield
        finally:
            self(*update, *(f"{field}={old}" for field, (_, old) in changed.items()))

    def _boot(self, stack):
        home = self._workspace.path / "home"
        for directory in (self.shared, home):
            directory.mkdir()
            os.chown(directory, system.UID, system.UID)
        mounts = {
            self.shared: self.shared,
            f"/home/{system.USER}": home,
            "/opt/apptainer": tool_dir("apptainer").parent,
            "/opt/tools": CACHE,
        }
        root = system.root()
        for name in _ADDRESSES:
            self.hosts[name] = Host(name, root, self._workspace, mounts)
            stack.callback(self.hosts[name].halt)

    def _connect(self):
        self("ip", "link", "add", "switch", "up", "type", "bridge")
        self("ip", "address", "add", f"{_ADDRESSES['login']}/24", "dev", "switch")
        for name in NODES:
            node = self.hosts[name]
            near = [name, "netns", str(self.login.pid)]
            far = ["eth0", "netns", str(node.pid)]
            run(required("ip", "iproute2"), "link", "add", *near, "type", "veth", "peer", *far)
            self("ip", "link", "set", name, "master", "switch", "up")
            node("ip", "address", "add", f"{_ADDRESSES[name]}/24", "dev", "eth0")
            node("ip", "link", "set", "eth0", "up")

    def _add_devices(self):
        """Both nodes seem to have a GPU, and c1 also InfiniBand."""
        for name in NODES:
            nvidia_smi = self.hosts[name].path("/usr/bin/nvidia-smi")
            nvidia_smi.write_text(_NVIDIA_SMI.format(node=name))
            nvidia_smi.chmod(0o755)
        self.hosts["c1"]("mkdir", "/dev/infiniband")
        self.hosts["c1"]("cp", "--archive", "/dev/null", "/dev/infiniband/uverbs0")

    def _start_daemons(self):
        names = "".join(f"{address} {name}\n" for name, address in _ADDRESSES.items())
        files = {
            "/etc/hosts": f"127.0.0.1 localhost\n{names}",
            "/etc/resolv.conf": "nameserver 127.0.0.1\n",
            "/etc/slurm/cgroup.conf": "CgroupPlugin=disabled\n",
            "/etc/munge/munge.key": os.urandom(64).hex(),
        }
        for host in self.hosts.values():
            host("mkdir", "-p", *_DIRECTORIES)
            for name, text in files.items():
                host.path(name).write_text(text)
            host("munged", "--force")
        self._configure("", _USUAL_GPU)
        self(*_DAEMONS["slurmctld"])
        for name in NODES:
            self.hosts[name]("slurmd")
        self._start_sshd()
        self._wait_in_service()

    def _start_sshd(self):
        """One key serves as both the host's and the user's."""
        directory = self._workspace.path
        run("ssh-keygen", "-q", "-ted25519", "-N", "", "-f", directory / "key")
        public = (directory / "key.pub").read_text()
        (directory / "known_hosts").write_text(f"login {public}")
        enter = shlex.join(self.login.entering())
        client = _SSH.format(user=system.USER, directory=directory, enter=enter)
        (directory / "ssh_config").write_text(client)
        (directory / "home/.ssh").mkdir()
        (directory / "home/.ssh/authorized_keys").write_text(public)
        shutil.copy(directory / "key", self.login.path("/etc/ssh/key"))
        self.login.path("/etc/ssh/sshd_config").write_text(_SSHD)
        self(*_DAEMONS["sshd"])

    def _configure(self, line, gpu):
        for host in self.hosts.values():
            host.path("/etc/slurm/slurm.conf").write_text(f"{_SLURM.format(gpu=gpu)}{line}\n")
            host.path("/etc/slurm/gres.conf").write_text(f"Name=gpu Type={gpu} File=/dev/zero\n")

    def _reconfigure(self, line, gpu):
        self._configure(line, gpu)
        self("scontrol", "reconfigure")
        self._wait_in_service()

    def _wait_in_service(self):
        def in_service():
            states = self("sinfo", "--noheader", "--partition=main", "-o%t").split()
            return states and set(states) <= {"idle", "mix", "alloc", "comp"}

        until(in_service, "the compute nodes", 60)
