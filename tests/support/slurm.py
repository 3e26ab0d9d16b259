"""A real one-host Slurm with accounting, and an sshd, on loopback. It needs root."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.engines import require_root, required, run
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port

SYSTEM_PYTHON = "/usr/bin/python3"
"""It has none of vknode's libraries."""
_PACKAGES = {
    **{name: name for name in ("slurmctld", "slurmd", "slurmdbd")},
    "sbatch": "slurm-client",
    "munged": "munge",
    "mariadbd": "mariadb-server",
    "sshd": "openssh-server",
    "ssh": "openssh-client",
    "python3": "python3",
}
# The shell stays as process 1, and reaps orphans.
_IN_A_PID_NAMESPACE = (
    *("unshare", "--pid", "--fork", "--mount-proc", "--kill-child"),
    *("sh", "-c", '"$@"; exit', "sh"),
)
_SLURM = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthInfo=socket={d}/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={d}/state
SlurmdSpoolDir={d}/spool
SlurmctldPidFile={d}/slurmctld.pid
SlurmdPidFile={d}/slurmd.pid
FirstJobId={ports[0]}000
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=200
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
MessageTimeout=4
MinJobAge={min_job_age}
KillWait=3
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName=c1 NodeHostname={host} NodeAddr={address} CPUs={cpus} RealMemory={cpus}000 Gres=gpu:2
PartitionName=main Nodes=c1 Default=YES MaxTime=600
PartitionName=urgent Nodes=c1 PriorityTier=2
"""
_MEMORY = """
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=task=2
JobAcctGatherParams=OverMemoryKill
"""
_ACCOUNTING = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={ports[2]}
AccountingStoragePass={d}/munge.sock
AccountingStorageEnforce=associations,limits
"""
_SLURMDBD = """
AuthInfo=socket={d}/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost={host}
DbdAddr=127.0.0.1
DbdPort={ports[2]}
PidFile={d}/slurmdbd.pid
SlurmUser=root
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={ports[3]}
StorageUser=root
"""
_SSHD = """
ListenAddress 127.0.0.1:{ports[4]}
HostKey {d}/key
AuthorizedKeysFile {d}/key.pub
PidFile none
StrictModes no
UsePAM no
"""
_SSH = """
Host login
HostName 127.0.0.1
Port {ports[4]}
IdentityFile {d}/key
UserKnownHostsFile {d}/known_hosts
"""


def prepare():
    """Returns the directories of the programs that jobs need."""
    require_root()
    for program, package in _PACKAGES.items():
        required(program, package)
    return [tool_dir("apptainer"), tool_dir("bubblewrap")]


class Cluster:
    """A subclass is called with a command, and runs it as Slurm's administrator."""

    def jobs(self, fields="%i", states="PENDING,RUNNING,SUSPENDED,COMPLETING"):
        return self("squeue", "--noheader", f"--states={states}", f"-o{fields}").splitlines()

    def clear(self):
        if jobs := self.jobs():
            self("scancel", "--quiet", *jobs)
        until(lambda: not self.jobs(), "Slurm's jobs to end", 60)


class Slurm(Cluster):
    """Call it with a command. It leaves the cgroups alone."""

    def __init__(
        self,
        *,
        accounting=False,
        polls_memory=False,
        cpus=8,
        min_job_age=300,
        address="127.0.0.1",
        confined=False,
    ):
        """`address` is that of the host's name, on which slurmctld and slurmd listen.

        If it is `confined`, slurmd and its jobs see no other process, and so can signal none.
        """
        self._confined = confined
        self._programs, self._daemons = prepare(), {}
        self._accounting = accounting
        self._conf = _SLURM + _ACCOUNTING * accounting + _MEMORY * polls_memory
        self.directory = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.directory.chmod(0o755)
        self._env = os.environ | {"SLURM_CONF": str(self.directory / "slurm.conf")}
        self._values = {
            "d": self.directory,
            "host": socket.gethostname().partition(".")[0],
            "ports": [reserve_port() for _ in range(5)],
            "address": address,
            "cpus": cpus,
            "min_job_age": min_job_age,
        }

    def __enter__(self):
        try:
            self._start_all()
        except BaseException as error:
            for log in self.directory.glob("*.log"):
                error.add_note(f"{log.name}: {log.read_text()[-1500:]}")
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if {"slurmctld", "slurmd"} <= self._daemons.keys():
            with suppress(AssertionError):
                self.clear()
        for name in reversed(list(self._daemons)):
            self.stop(name)
        shutil.rmtree(self.directory)

    def __call__(self, *command, **options):
        return run(*command, env=self._env, cwd=self.directory, **options).strip()

    def config(self, work_dir, *, ssh=False):
        """For the provider. The registries of the tests speak plain HTTP."""
        setup = [
            f"export PATH={':'.join(map(str, self._programs))}:/usr/bin:/bin",
            f"export SLURM_CONF={self._env['SLURM_CONF']} HOME={self.directory}",
            "export APPTAINER_USERNS=1 APPTAINER_NO_HTTPS=1",
        ]
        config = {"workDir": str(work_dir), "python": SYSTEM_PYTHON, "setup": setup}
        remote = {"ssh": f"-F {self.directory}/ssh_config login"} if ssh else {}
        return config | remote | {"pollInterval": "300ms"}

    def limit(self, **limits):
        changes = (f"{name}={value}" for name, value in limits.items())
        self("sacctmgr", "-i", "modify", "qos", "normal", "set", *changes)

    def start(self, name):
        d, ports = self.directory, self._values["ports"]
        arguments, port = {
            "mariadbd": (
                [
                    *("--no-defaults", "--user=root", f"--datadir={d}/db", "--skip-grant-tables"),
                    *(f"--socket={d}/db.sock", "--bind-address=127.0.0.1", f"--port={ports[3]}"),
                    "--innodb-flush-log-at-trx-commit=0",
                    f"--tmpdir={d}",  # or it deletes other servers' temporary tables
                ],
                ports[3],
            ),
            "slurmdbd": (["-D"], ports[2]),
            "slurmctld": (["-D"], ports[0]),
            "slurmd": (["-D", "-Nc1"], ports[1]),
            "sshd": (["-D", "-e", "-f", d / "sshd_config"], ports[4]),
        }[name]
        self._spawn(name, *arguments)
        until(lambda: self._listens(name, port), f"{name} to listen", 60)

    def stop(self, name):
        daemon = self._daemons.pop(name)
        if not self._is_confined(name):  # unshare passes on only its own death
            daemon.terminate()
            with suppress(subprocess.TimeoutExpired):
                daemon.wait(10)
        daemon.kill()
        daemon.wait()

    @contextmanager
    def without(self, name):
        """The sessions of sshd end too."""
        for session in psutil.Process(self._daemons[name].pid).children():
            with suppress(psutil.NoSuchProcess):
                session.kill()
        self.stop(name)
        try:
            yield
        finally:
            self.start(name)

    def _start_all(self):
        d = self.directory
        files = {
            "slurm.conf": self._conf,
            "slurmdbd.conf": _SLURMDBD,
            "gres.conf": "Name=gpu File=/dev/null,/dev/zero\n",
            "sshd_config": _SSHD,
            "ssh_config": _SSH,
            "munge.key": os.urandom(64).hex(),
        }
        for name, text in files.items():
            (d / name).write_text(text.format(**self._values))
            (d / name).chmod(0o600 if name in ("munge.key", "slurmdbd.conf") else 0o644)
        munge = [f"--socket={d}/munge.sock", f"--key-file={d}/munge.key", f"--seed-file={d}/seed"]
        self._spawn("munged", "-F", "--force", f"--pid-file={d}/munged.pid", *munge)
        until((d / "munge.sock").exists, "munge")
        if self._accounting:
            (d / "db").mkdir()
            self.start("mariadbd")
            self.start("slurmdbd")
            self("sacctmgr", "-i", "add", "cluster", "test")
            # With this MariaDB, a user's limits all read as 0. Those of a QOS override them.
            self.limit(MaxJobsPU=9999, MaxJobsAccruePU=9999, MaxSubmitJobsPU=9999, MaxWall=600)
        self.start("slurmctld")
        self.start("slurmd")
        self("ssh-keygen", "-q", "-ted25519", "-N", "", "-fkey")
        known = f"[127.0.0.1]:{self._values['ports'][4]} {(d / 'key.pub').read_text()}"
        (d / "known_hosts").write_text(known)
        Path("/run/sshd").mkdir(exist_ok=True)
        self.start("sshd")
        until(lambda: self("sinfo", "-h", "-pmain", "-o%t") == "idle", "Slurm's node")

    def _spawn(self, name, *arguments):
        with (self.directory / f"{name}.log").open("a") as log:
            command = [required(name, _PACKAGES[name]), *arguments]
            if self._is_confined(name):
                command = [*_IN_A_PID_NAMESPACE, *command]
            self._daemons[name] = subprocess.Popen(command, env=self._env, stdout=log, stderr=log)

    def _is_confined(self, name):
        return self._confined and name == "slurmd"

    def _listens(self, name, port):
        assert self._daemons[name].poll() is None, f"{name} has exited"
        with socket.socket() as client:
            host = self._values["address"] if name in ("slurmctld", "slurmd") else "127.0.0.1"
            return client.connect_ex((host, port)) == 0
