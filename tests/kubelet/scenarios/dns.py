"""Host names, /etc/hosts, /etc/resolv.conf, and finding Services by name."""

from tests.kubelet.manifests import IDLE, resource, serve, sh
from tests.kubelet.points import event, idling, ready, succeeded
from tests.kubelet.scenario import DOCKER, one_pod, scenario

# Neither comments, nor the order of the three kinds of line, mean anything to a resolver.
RESOLVER = "for kind in nameserver search options; do grep ^$kind /etc/resolv.conf || true; done"
HOSTS = "grep '^[^#]' /etc/hosts | tr '\\t' ' '"
NAMES = f"hostname; hostname -f; {HOSTS}"
CLUSTER = (
    "nameserver NODE_IP",
    "search NAMESPACE.svc.cluster.local svc.cluster.local cluster.local host.test",
    "options ndots:5",
)
HOST = ("nameserver 10.77.0.2", "search host.test", "options attempts:1")
ALIASES = [{"ip": "192.0.2.1", "hostnames": ["one.test", "two.test"]}]


def resolver(name, shows, **spec):
    one_pod(name, sh(RESOLVER), shows=shows, on=DOCKER, **spec)


def patiently(command):
    """Cluster DNS and kube-proxy learn of a Service a moment after it is made."""
    return f"until timeout 3 {command} 2> /dev/null; do sleep 0.5; done"


resolver("cluster_first_is_the_default", CLUSTER)
resolver("default_is_the_nodes", HOST, dnsPolicy="Default")
resolver("cluster_first_on_the_host_network_is_the_nodes", HOST, hostNetwork=True)
resolver(
    "cluster_first_with_host_net_is_the_clusters",
    CLUSTER,
    hostNetwork=True,
    dnsPolicy="ClusterFirstWithHostNet",
)
resolver(
    "none_has_only_the_pods_config",
    ("nameserver 192.0.2.53", "search a.test b.test", "options edns0"),
    dnsPolicy="None",
    dnsConfig={
        "nameservers": ["192.0.2.53"],
        "searches": ["a.test", "b.test"],
        "options": [{"name": "edns0"}],
    },
)
resolver(
    "none_inherits_nothing",
    "192.0.2.53",
    dnsPolicy="None",
    dnsConfig={"nameservers": ["192.0.2.53"]},
)
resolver(
    "config_is_merged_into_the_policy",
    ("nameserver 192.0.2.53", "host.test a.test", "options ndots:2"),
    dnsConfig={
        "nameservers": ["192.0.2.53"],
        "searches": ["a.test", "cluster.local"],
        "options": [{"name": "ndots", "value": "2"}],
    },
)

one_pod("the_host_name_is_the_pods", sh(NAMES), shows="main.log: POD_IP pod", on=DOCKER)
one_pod("the_host_name_can_be_chosen", sh(NAMES), hostname="web", shows="POD_IP web", on=DOCKER)
one_pod(
    "a_subdomain_gives_a_full_name",
    sh(NAMES),
    hostname="web",
    subdomain="sub",
    shows=("main.log: web\n", "POD_IP web.sub.NAMESPACE.svc.cluster.local web"),
    on=DOCKER,
)
one_pod(
    "the_host_name_can_be_the_full_name",
    sh(NAMES),
    subdomain="sub",
    setHostnameAsFQDN=True,
    shows="main.log: pod.sub.NAMESPACE.svc.cluster.local\npod/main.log: pod.sub.",
    on=DOCKER,
)
one_pod(
    "a_full_name_too_long_for_the_kernel_holds_the_pod",
    sh("true"),
    hostname="h" * 40,
    subdomain="sub",
    setHostnameAsFQDN=True,
    until=event("FailedCreatePodSandBox"),
    shows="main.state: waiting ContainerCreating",
    on=DOCKER,
)
one_pod(
    "aliases_are_added_to_hosts",
    sh(HOSTS),
    hostAliases=ALIASES,
    shows="192.0.2.1 one.test two.test",
    on=DOCKER,
)
one_pod(
    "the_host_network_has_the_nodes_name_and_hosts",
    sh(f"hostname; {HOSTS}"),
    hostNetwork=True,
    hostAliases=ALIASES,
    shows=("main.log: n1", "NODE_IP n1", "192.0.2.1 one.test two.test"),
    on=DOCKER,
)
one_pod(
    "a_volume_can_replace_hosts",
    sh(HOSTS, volumeMounts=[{"name": "v", "mountPath": "/etc/hosts", "subPath": "hosts"}]),
    volumes=[{"name": "v", "configMap": {"name": "config"}}],
    given=[resource("ConfigMap", "config", data={"hosts": "192.0.2.2 mine\n"})],
    shows="main.log: 192.0.2.2 mine",
    on=DOCKER,
)


@scenario(f"main.log: {'a' * 62}\n", on=DOCKER)
def a_long_name_is_cut_to_a_host_name(trial):
    name = f"{'a' * 62}-long"
    trial.run(sh("hostname"), name=name)
    trial.observe(succeeded, name, label="pod")


def start_server(trial, service, **spec):
    (trial.shared / "page").write_text("served")
    ports = [{"port": 80, "targetPort": 8080}]
    trial.create(
        resource("Service", "web", spec={"selector": {"app": "web"}, "ports": ports, **service})
    )
    labels = {"labels": {"app": "web"}}
    trial.run(sh(f"{serve(8080)}; {IDLE}"), name="server", metadata=labels, **spec)
    trial.wait(ready & idling, "server")


@scenario("main.log: served", on=DOCKER)
def a_service_is_reached_by_name(trial):
    start_server(trial, {})
    trial.run(sh(patiently("wget -qO- http://web/page")))
    trial.observe(succeeded)


@scenario("main.log: served", on=DOCKER)
def a_pod_is_reached_through_a_headless_service(trial):
    start_server(trial, {"clusterIP": "None"}, hostname="first", subdomain="web")
    trial.run(sh(patiently("wget -qO- http://first.web:8080/page")))
    trial.observe(succeeded)
