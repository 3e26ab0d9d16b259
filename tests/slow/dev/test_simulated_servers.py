"""Webhooks and aggregated APIs that only simulated pods stand behind."""

import json

from tests.support import servers
from tests.support.api import Api
from tests.support.deploy.chart import helm
from tests.support.servers import as_list, outcome, try_guarded
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port
from vknode.testing import DevCluster

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1"
API_SERVICE = "/apis/apiregistration.k8s.io/v1/apiservices/v1.toys.example.com"


def test_a_charts_webhooks_and_api_break_nothing_from_its_install_to_its_removal(tmp_path, logs):
    chart = tmp_path / "chart"
    (chart / "templates").mkdir(parents=True)
    (chart / "Chart.yaml").write_text("{apiVersion: v2, name: server, version: 1.0.0}")
    objects = [servers.service(), servers.pod("simulated", "app"), servers.api_service()]
    for number, obj in enumerate([*objects, servers.webhook(), servers.webhook(kind="Mutating")]):
        (chart / "templates" / f"{number}.yaml").write_text(json.dumps(obj))

    with DevCluster() as dev:
        where = f"--kubeconfig={dev.kubeconfig}"

        def check_writes():
            assert "created" in try_guarded(dev.kubectl)
            dev.kubectl("create", "namespace", "brief")
            dev.kubectl("create", "--namespace=brief", "deployment", "web", "--image=web")
            dev.kubectl("rollout", "status", "--namespace=brief", "deployment/web")
            dev.kubectl("delete", "namespace", "brief", "--timeout=60s")
            dev.kubectl("api-resources")

        helm("install", "server", chart, where, "--wait")
        dev.kubectl("wait", "apiservice/v1.toys.example.com", "--for=condition=Available")
        check_writes()
        assert not logs.named("event.write_failed")
        assert "only simulated by vknode dev" in servers.convert_a_shape(dev.kubectl)
        proxied = "--raw=/api/v1/namespaces/default/services/https:server:443/proxy/"
        assert "only simulated by vknode dev" in outcome(dev.kubectl, "get", proxied)

        helm("upgrade", "server", chart, where, "--wait")
        assert "created" in try_guarded(dev.kubectl)
        api = Api(dev.kubeconfig)
        until(lambda: api.get(API_SERVICE)["spec"]["service"]["name"] != "server", "the stand-in")
        helm("uninstall", "server", where)
        assert api.get(API_SERVICE) is None

    assert sorted(line["object"] for line in logs.named("simulated.passed_over")) == [
        "apiservices/v1.toys.example.com",
        "mutatingwebhookconfigurations/guard",
        "validatingwebhookconfigurations/guard",
    ]


def test_only_a_simulated_service_is_passed_over_and_from_the_first_moment(tmp_path):
    kept = tmp_path / "kept"
    with DevCluster(cluster_dir=kept) as dev:
        api = Api(dev.kubeconfig)
        api.create("/api/v1/namespaces/default/services", servers.service())
        for number in range(20):  # one request follows the other at once, as a chart's do
            name = f"guard-{number}"
            api.create(f"{WEBHOOKS}/validatingwebhookconfigurations", servers.webhook(name))
            for _ in range(3):
                api.create("/api/v1/namespaces/default/configmaps", servers.guarded(name))

        by_url = {"url": f"https://127.0.0.1:{reserve_port()}"}
        misspelt = {"service": servers.SERVICE | {"name": "sever"}}
        external = {"service": servers.SERVICE | {"name": "mine", "port": reserve_port()}}
        mine = servers.service("mine", type="ExternalName", externalName="127.0.0.1")
        others = {"url": by_url, "misspelt": misspelt, "external": external}
        webhooks = [servers.webhook(name, client_config=config) for name, config in others.items()]
        dev.kubectl("apply", "-f-", stdin=as_list(mine, *webhooks, servers.api_service()))
        for name in others:
            until(
                lambda name=name: "failed calling webhook" in try_guarded(dev.kubectl, name), name
            )
        until(lambda: api.get(API_SERVICE)["spec"]["service"]["name"] != "server", "the stand-in")

    with DevCluster(cluster_dir=kept, disable="passing-over") as dev:
        assert "has no ready endpoint" in try_guarded(dev.kubectl, "guard-0")
        restored = Api(dev.kubeconfig).get(API_SERVICE)
        assert restored["spec"]["service"] == servers.SERVICE | {"port": 443}
        assert restored["spec"]["caBundle"] == servers.CA_BUNDLE
        assert "vknode/passed-over" not in restored["metadata"]["annotations"]


def test_a_strict_pod_that_waits_for_a_secret_names_the_rule_that_lets_it_start():
    main = {
        "name": "main",
        "image": "app",
        "volumeMounts": [{"name": "certs", "mountPath": "/certs"}],
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "absent", "key": "a"}}}],
    }
    spec = {
        "containers": [main],
        "volumes": [{"name": "certs", "secret": {"secretName": "absent"}}],
    }
    config = {"strict": True, "rules": [{"selector": "lenient", "ignore-missing": True}]}
    with DevCluster(provider_config=config) as dev:
        api = Api(dev.kubeconfig)
        pods = "/api/v1/namespaces/default/pods"
        api.create(pods, {"metadata": {"name": "strict"}, "spec": spec})
        api.create(pods, {"metadata": {"name": "lenient", "labels": {"lenient": ""}}, "spec": spec})
        dev.kubectl("wait", "pod/lenient", "--for=condition=Ready")
        failures = lambda: [e for e in api.events("strict") if e["reason"] == "FailedMount"]  # noqa: E731
        message = until(failures, "the Event")[0]["message"]
        assert 'secret "absent" not found' in message
        assert "`ignore-missing: true`" in message
        assert api.get(f"{pods}/strict")["status"]["phase"] == "Pending"

        # node-exporter's chart avoids virtual nodes in this way.
        avoid = {
            "matchExpressions": [
                {"key": "type", "operator": "NotIn", "values": ["virtual-kubelet"]}
            ]
        }
        required = {
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [avoid]}
        }
        picky = {
            "containers": [{"name": "main", "image": "app"}],
            "affinity": {"nodeAffinity": required},
        }
        api.create(pods, {"metadata": {"name": "picky"}, "spec": picky})
        dev.kubectl("wait", "pod/picky", "--for=condition=Ready")


def test_the_api_server_reaches_a_pod_of_the_process_provider():
    port = reserve_port()
    with DevCluster("process") as dev:
        objects = as_list(servers.service(), servers.pod("real", "none", port))
        dev.kubectl("apply", "-f-", stdin=objects)
        dev.kubectl("wait", "pod/real", "--for=condition=Ready", "--timeout=60s")
        servers.check_the_api_server_reaches(dev.kubectl, "real", port)
