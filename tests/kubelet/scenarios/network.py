"""Addresses and ports. The ports here are 84xx, since some pods share the host's."""

from tests.kubelet.lab import layout
from tests.kubelet.manifests import IDLE, await_file, env, field, serve, sh
from tests.kubelet.points import idling, ready
from tests.kubelet.scenario import DOCKER, one_pod, scenario
from tests.support.engines import run

one_pod(
    "containers_share_localhost",
    sh(f"{await_file('page')}; wget -qO- http://127.0.0.1:8401/page; touch /shared/done"),
    sh(
        f"{serve(8401)}; echo served > /shared/new; mv /shared/new /shared/page;"
        f" {await_file('done')}",
        "server",
    ),
    shows="main.log: served",
)
one_pod(
    "a_pod_on_the_host_network_has_the_nodes_address",
    sh("echo $IP; ip -o link show lab0 | wc -l", env=env(IP=field("status.podIP"))),
    hostNetwork=True,
    shows=("main.log: NODE_IP", "main.log: 1"),
)
one_pod(
    "the_api_server_is_reached_through_its_service",
    sh(
        "until echo | nc -w 3 $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT > /dev/null;"
        " do sleep 0.5; done; echo connected"
    ),
    shows="main.log: connected",
)


@scenario("page: served", on=DOCKER)
def a_host_port_leads_to_the_container(trial):
    (trial.shared / "page").write_text("served")
    trial.run(sh(f"{serve(80)}; {IDLE}", ports=[{"containerPort": 80, "hostPort": 8402}]))
    trial.observe(ready & idling)
    trial.note("page", run("busybox", "wget", "-qO-", f"http://{layout.NODE_IP}:8402/page"))
