"""An agent that runs on while its cluster is restored from a backup of etcd."""

import shutil
import signal
from contextlib import contextmanager

import psutil
import pytest

from tests.support.api import Api
from tests.support.deploy.cluster import Cluster
from tests.support.space import Space
from tests.support.waiting import until


@contextmanager
def stopped(cluster):
    """Gives etcd's data directory, while etcd and the API server are down."""
    _, *arguments = psutil.Process(cluster._processes._children["etcd"].pid).cmdline()
    cluster.stop_api_server()
    cluster._processes.kill("etcd")
    yield cluster.kubeconfig.with_name("etcd")
    cluster._processes.start(cluster.bin_dir / "etcd", arguments)
    cluster.start_api_server()


@pytest.mark.parametrize("paused", [False, True], ids=["sees the outage", "misses the outage"])
def test_a_new_pod_runs_after_etcd_is_restored(pytestconfig, name, spawn_agent, tmp_path, paused):
    with Cluster(pytestconfig) as cluster:
        space, backup = Space(cluster.api, name), tmp_path / "backup"
        with stopped(cluster) as data:
            shutil.copytree(data, backup)
        space.api = Api(cluster.kubeconfig)
        agent = spawn_agent(kubeconfig=cluster.kubeconfig)
        for number in range(300):
            space.create("configmaps", f"c{number}")
        space.run("lost")
        space.wait_ready("lost")

        if paused:
            agent.send_signal(signal.SIGSTOP)
        with stopped(cluster) as data:
            shutil.rmtree(data)
            backup.rename(data)
        agent.send_signal(signal.SIGCONT)

        space.api = Api(cluster.kubeconfig)
        space.run()
        space.wait_ready()
        until(lambda: space.api.node(name), "the Node to be registered again")
