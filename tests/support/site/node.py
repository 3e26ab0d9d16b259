"""An agent with the slurm provider, and short ways to look at its pods' jobs."""

import json
import re
from pathlib import Path

from tests.support.agents import flags, run_vknode
from tests.support.host import Host
from tests.support.waiting import until


class SlurmNode(Host):
    """`directory` is one that the test, the login node and the jobs can all write to."""

    def __init__(self, request, slurm, config, registries, directory):
        super().__init__(request, "slurm", config)
        self.slurm = slurm
        self.directory = directory
        self.registry, self.private_registry = registries
        self.image = f"{self.registry}/busybox:1"

    @property
    def work(self):
        return Path(self._config["workDir"])

    def use_new_work_dir(self):
        """Tests otherwise share one, so that each need not copy the runner and convert an image."""
        self.configure(workDir=str(self.directory / "work dir"))

    def start(self, settings=None, variables=None, *, setup=(), **config):
        """The lines in `setup` follow those that are configured."""
        quick = {"ping_interval": "300ms", "full_resync_period": "1s"}
        setup = [*self._config["setup"], *setup]
        return super().start(quick | (settings or {}), variables, setup=setup, **config)

    def configure(self, **config):
        """Replaces keys of the config, for every agent from now on."""
        self._config |= config

    def doctor(self, *, setup=(), **config):
        """Runs `vknode doctor` on the config that `start` would make of the same arguments."""
        file = self.directory / "doctor.json"
        setup = [*self._config["setup"], *setup]
        file.write_text(json.dumps(self._config | config | {"setup": setup}))
        settings = {
            "provider": "slurm",
            "provider_config": file,
            "state_dir": self.state,
            "kubeconfig": self._plane.kubeconfig,
            "node_ip": "127.0.0.1",
            "kubelet_port": 0,
        }
        return run_vknode("doctor", *flags(settings))

    def wrap(self, command, script):
        """Returns lines for `setup` that put a script in front of a command, which is `$REAL`."""
        directory = self.directory / "bin"
        directory.mkdir(exist_ok=True)
        others = f'$(echo "$PATH" | sed "s|{directory}:||g")'
        real = f'REAL=$(PATH="{others}" command -v {command})'
        (directory / command).write_text(f"#!/bin/bash\n{real}\n{script}\n")
        (directory / command).chmod(0o755)
        return [f"export PATH={directory}:$PATH"]

    def job(self, name="p"):
        """Returns the id of the pod's latest job, once there is one."""
        wanted = f" {self.space.name}/{name}"

        def found():
            lines = self.slurm.jobs("%i %k", "all")
            return [int(line.split()[0]) for line in lines if line.endswith(wanted)]

        return str(max(until(found, f"the job of {name}")))

    def shown(self, name="p"):
        """Returns the fields that `scontrol` shows of the pod's job."""
        text = self.slurm("scontrol", "show", "job", self.job(name))
        return dict(re.findall(r"(\S+?)=(\S*)", text))

    def compute_node(self, name="p"):
        """Returns the host of a site on which the pod's job has started."""
        return self.slurm.hosts[self.shown(name)["BatchHost"]]

    def wait_shielded(self, containers=1):
        """Waits until Apptainer's starters are traced, just after their containers begin."""

        def is_traced(starter):
            return "\nTracerPid:\t0\n" not in Path(f"/proc/{starter.pid}/status").read_text()

        def count_traced():
            hosts = self.slurm.hosts.values()
            return sum(is_traced(found) for host in hosts for found in host.processes("starter"))

        until(lambda: count_traced() == containers, "Apptainer's processes to be shielded")

    def capacity(self):
        return self.space.api.node(self.space.name)["status"].get("capacity", {})

    def forward(self, port, pod="p"):
        """Starts `kubectl port-forward`, and returns its local port."""
        line = self.begin("port-forward", pod, f":{port}").stdout.readline()
        return int(re.search(rb":(\d+) ", line)[1])

    def run_counted(self, name="p", then="true"):
        """Runs a pod that records each of its runs. It needs `runtime: none`."""
        script = f"echo {name} >> {self.directory}/runs; {then}"
        self.run(self.sh(script), name=name, restartPolicy="Never")

    def check_each_ran_once(self, *names):
        for name in names:
            self.space.wait_phase("Succeeded", name, timeout=60)
        until(lambda: not self.slurm.jobs(), "every job to end")
        assert sorted((self.directory / "runs").read_text().split()) == sorted(names)

    def job_files(self, pattern="*"):
        """Returns the directories of this node's jobs, or whatever else matches from there."""
        return list(self.work.glob(f"nodes/{self.space.name}-*/{pattern}"))

    def check_nothing_is_left(self):
        super().check_nothing_is_left()
        until(lambda: not self.job_files() + self.slurm.jobs(), "the jobs and their files to go")


def checked(node):
    """Yields the node to a test, and then checks that its pods leave nothing."""
    yield node
    try:
        node.check_nothing_is_left()
    finally:
        node.slurm.clear()
