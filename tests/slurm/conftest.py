"""Each test process has a Slurm of its own. Each test also checks that its pods leave nothing."""

import pytest

from tests.kubelet.lab import images
from tests.kubelet.lab.registry import serve_registry
from tests.real.conftest import Host
from tests.support.slurm import Slurm
from tests.support.waiting import until
from vknode.local.ports import reserve_port


class Site(Host):
    def __init__(self, request, *, ssh):
        self.slurm, self.registry, self.private_registry = (
            request.getfixturevalue("slurm"),
            *request.getfixturevalue("registries"),
        )
        self.work = request.getfixturevalue("tmp_path") / "work dir"
        super().__init__(request, "slurm", self.slurm.config(self.work, ssh=ssh))
        self.image = f"{self.registry}/busybox:1"

    def start(self, settings=None, variables=None, *, setup=(), **config):
        quick = {"ping_interval": "300ms", "full_resync_period": "1s"}
        setup = [*self._config["setup"], *setup]
        return super().start(quick | (settings or {}), variables, setup=setup, **config)

    def configure(self, *, setup=(), **config):
        """For every agent from now on."""
        self._config |= config | {"setup": [*self._config["setup"], *setup]}

    def wrap(self, command, script):
        """Lines for `setup`, which put a script in front of a command. `$REAL` is the command."""
        (directory := self.directory / "bin").mkdir(exist_ok=True)
        real = f'REAL=$(PATH="${{PATH#*:}}" command -v {command})'
        (directory / command).write_text(f"#!/bin/bash\n{real}\n{script}\n")
        (directory / command).chmod(0o755)
        return [f"export PATH={directory}:$PATH"]

    def job(self, name="p"):
        """The id of the pod's latest job, once there is one."""
        wanted = f" {self.space.name}/{name}"

        def found():
            return [line for line in self.slurm.jobs("%i %k", "all") if line.endswith(wanted)]

        return max(until(found, f"the job of {name}")).split()[0]

    def job_files(self):
        return list(self.work.glob("nodes/*/*"))

    def check_nothing_is_left(self):
        super().check_nothing_is_left()
        until(lambda: not self.job_files() + self.slurm.jobs(), "the jobs and their files to go")


@pytest.fixture(scope="session")
def slurm():
    with Slurm(accounting=True, polls_memory=True) as slurm:
        yield slurm


@pytest.fixture(scope="session")
def registries():
    """A public one, and one for `reader:secret`."""
    addresses = [f"localhost:{reserve_port()}" for _ in range(2)]
    serve_registry(addresses[0], images.catalogue())
    serve_registry(addresses[1], images.catalogue(), "reader:secret")
    return addresses


def _site(request, *, ssh):
    yield (site := Site(request, ssh=ssh))
    try:
        site.check_nothing_is_left()
    finally:
        site.slurm.clear()


@pytest.fixture(params=["local", "ssh"])
def site(request):
    yield from _site(request, ssh=request.param == "ssh")


@pytest.fixture
def remote(request):
    """For what does not depend on the way to the login node."""
    yield from _site(request, ssh=True)
