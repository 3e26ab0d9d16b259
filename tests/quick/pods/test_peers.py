"""The names of a pod's peers: which there are, and how they get into its hosts file."""

import pytest

from tests.support.waiting import until
from vknode import Ended, Provider, Running
from vknode.containers.volumes.peers import write_peers
from vknode.podspec.names import HOSTS_HEADING, HostsEntry

RANKS = {"labels": {"job": "train"}}


@pytest.fixture
def names(start_agent):
    """Gives the address of each name that the provider last got for a pod."""
    given = {}

    class OnHosts(Provider):
        _names_peers = True
        poll_interval = 0.1

        async def start(self, run, pod):
            await self.update(run, pod)
            return self._state(run)

        async def update(self, run, pod):
            given[pod.name] = pod._peers

        async def observe(self, runs):
            return {run.key: self._state(run) for run in runs}

        async def stop(self, run, grace):
            return Ended(exit_code=0)

        def _state(self, run):
            facts = run.manifest["metadata"]["annotations"]
            return Running(addresses=[facts["address"]], ready="unready" not in facts)

    def names(pod):
        found = {}
        for address, its_names in given.get(pod, ()):
            for name in its_names:
                found.setdefault(name, []).append(address)
        return found

    start_agent(OnHosts)
    return names


def run_rank(space, name, address, **annotations):
    metadata = RANKS | {"annotations": {"address": address, **annotations}}
    space.run(name, metadata, hostname=name, subdomain="ranks")


def test_a_headless_service_names_its_ready_pods_and_follows_them(space, names):
    run_rank(space, "a", "192.0.2.1")
    run_rank(space, "b", "192.0.2.2")
    run_rank(space, "c", "192.0.2.3", unready="")
    space.create("services", "ranks", spec={"selector": RANKS["labels"], "clusterIP": "None"})
    until(lambda: names("c").get("ranks") == ["192.0.2.1", "192.0.2.2"], "both ready ranks")
    for name in ("b.ranks", f"b.ranks.{space.name}", f"b.ranks.{space.name}.svc.cluster.local"):
        assert names("c")[name] == ["192.0.2.2"]

    space.delete("b", grace=0)
    run_rank(space, "b", "192.0.2.9")
    until(lambda: names("a").get("b.ranks") == ["192.0.2.9"], "the name to follow its pod")
    assert "c.ranks" not in names("a")
    space.api.patch(space.path("services", "ranks"), {"spec": {"publishNotReadyAddresses": True}})
    until(lambda: "c.ranks" in names("a"), "the name of an unready pod")


def test_an_ordinary_service_has_a_name_while_one_pod_is_all_behind_it(space, names, monkeypatch):
    monkeypatch.setattr("vknode.pods.peers._RECHECK_INTERVAL", 0.1)
    ports = [{"port": 80, "targetPort": 8080}]
    space.create("services", "head", spec={"selector": RANKS["labels"], "ports": ports})
    run_rank(space, "a", "192.0.2.1")
    until(lambda: names("a").get("head") == ["192.0.2.1"], "the Service's name")
    until(lambda: space.events("PortNotMapped"), "the Warning about its port")

    space.run("elsewhere", RANKS, nodeName="another-node")
    status = {"status": {"podIP": "192.0.2.50"}}
    space.api.patch(f"{space.path('pods', 'elsewhere')}/status", status)
    until(lambda: "head" not in names("a"), "the name to go")


def test_a_hosts_file_is_rewritten_in_place_and_keeps_what_a_container_has_added(tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text(f"{HOSTS_HEADING}.\n127.0.0.1\tlocalhost\n")
    resolver = tmp_path / "resolver"
    resolver.write_text("nameserver 192.0.2.53\n")
    inode = hosts.stat().st_ino

    def entries():
        return [line for line in hosts.read_text().splitlines() if line[:1].isdigit()]

    write_peers(tmp_path, [HostsEntry(f"192.0.2.{n}", (f"rank-{n}",)) for n in (1, 2)])
    with hosts.open("a") as file:
        file.write("192.0.2.99\tmine\n")
    size = hosts.stat().st_size
    write_peers(tmp_path, [HostsEntry("192.0.2.3", ("rank-2",))])
    assert entries() == ["127.0.0.1\tlocalhost", "192.0.2.3\trank-2", "192.0.2.99\tmine"]
    write_peers(tmp_path, [])
    assert entries() == ["127.0.0.1\tlocalhost", "192.0.2.99\tmine"]
    assert (hosts.stat().st_ino, hosts.stat().st_size) == (inode, size)
    assert resolver.read_text() == "nameserver 192.0.2.53\n"
