"""Real pods among the mock's, under `vknode dev` as an ordinary user on a host with no way out."""

import json
import re
import shutil
from contextlib import contextmanager

import psutil
import pytest

from tests.support import servers
from tests.support.agents import ROOT
from tests.support.manual import blocks, running
from tests.support.network_host import AS_ORDINARY_USER, NetworkHost
from tests.support.servers import as_list, try_guarded
from tests.support.waiting import has_ended, until
from vknode.dev.control_plane.binaries import find_binaries
from vknode.dev.pod_tools import fetch_missing_tools

SITE = {"apiVersion": "example.com/v1", "kind": "Site"}
CALL = """python -c '
import ssl, urllib.request
tls = ssl._create_unverified_context()
print(urllib.request.urlopen("https://server.default/hello", context=tls).read().decode())
'"""
RULES = [{"image": "server:*", "run": servers.PROGRAM}, {"image": "shell", "run": "sh -c"}]


@pytest.fixture
def start(tmp_path):
    """Return a function that runs a `vknode dev` command on the host."""
    find_binaries()  # the host could fetch nothing
    fetch_missing_tools()
    with NetworkHost(tmp_path) as host:

        @contextmanager
        def start(command, before=""):
            set_up = ["sh", "-c", f'{before}\ncd {tmp_path} && exec "$@"', "sh"]
            enter = [*host.enter, *set_up, *AS_ORDINARY_USER]
            with running(command, tmp_path, enter) as dev:
                yield dev
            assert host.helpers() == set()

        yield start


@pytest.fixture
def with_rules(tmp_path):
    (tmp_path / "rules.json").write_text(json.dumps({"rules": RULES}))
    return "vknode dev --provider-config rules.json --cluster-dir absent/../kept"


def shell_pod(script, **spec):
    mounts = [{"name": volume["name"], "mountPath": "/data"} for volume in spec.get("volumes", ())]
    container = {"name": "main", "image": "shell", "args": [script], "volumeMounts": mounts}
    spec |= {"containers": [container], "restartPolicy": "Never"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "shell"}, "spec": spec}


def output_of(dev, pod):
    dev.kubectl("create", "-f-", stdin=as_list(pod))
    dev.kubectl("wait", "pod/shell", "--for=jsonpath={..terminated.reason}", "--timeout=60s")
    output = dev.kubectl("logs", "shell")
    dev.kubectl("delete", "pod/shell")
    return output


def test_an_operator_runs_from_its_own_manifests_and_a_restart_picks_up_a_new_build(
    start, tmp_path
):
    shutil.copytree(ROOT / "docs/examples/sites", tmp_path / "docs/examples/sites")
    command, script = blocks("An operator, from its local build")
    with start(command) as dev:
        shown = dev.sh(f"exec 2>&1\n{script}")
        assert "a Site has at most 5 replicas" in shown
        assert len(re.findall(r"^blog-\S+ +1/1 +Running", shown, re.M)) == 3
        assert len(re.findall(r"^sites-\S+ +2/2 +Running", shown, re.M)) == 2

        operator = "deployment/sites"
        assert "'configure' succeeded" in dev.kubectl("logs", operator)
        assert "mock: metrics-proxy has started" in dev.kubectl("logs", operator, "-cmetrics-proxy")
        assert "tls.key" in dev.kubectl("exec", operator, "--", "ls", "/certs")
        assert not re.search(r"^sites-\S+ +10m +16Mi", dev.kubectl("top", "pods"), re.M)

        build = tmp_path / "docs/examples/sites/sites.py"
        build.write_text(build.read_text().replace("at most 5", "five or fewer"))
        dev.kubectl("rollout", "restart", operator)
        big = json.dumps(SITE | {"metadata": {"name": "big"}, "spec": {"replicas": 50}})

        def is_replaced():
            assert "created" not in servers.outcome(dev.kubectl, "create", "-f-", stdin=big)
            pods = json.loads(dev.kubectl("get", "pods", "-lapp=sites", "-ojson"))["items"]
            return all("annotations" in pod["metadata"] for pod in pods)

        until(is_replaced, "the old replicas to go", timeout=120)
        assert "five or fewer" in servers.outcome(dev.kubectl, "create", "-f-", stdin=big)
        assert dev.kubectl("get", "pods", "-ojsonpath={..restartCount}").split() == ["0"] * 7
        small = SITE | {"metadata": {"name": "shop"}, "spec": {"replicas": 1}}
        dev.kubectl("create", "-f-", stdin=json.dumps(small))
        dev.kubectl("wait", "deployment/shop", "--for=create")

        processes = psutil.process_iter(["cmdline", "cwd"])
        replicas = [p for p in processes if p.info["cwd"] == str(tmp_path) and p.name() == "kopf"]
        assert len(replicas) == 2
    assert all(map(has_ended, replicas))
    assert "passed_over" not in dev.output


def test_a_service_is_passed_over_until_a_real_pod_stands_behind_it(start, with_rules):
    with start(with_rules) as dev:
        objects = [servers.service(), servers.pod("simulated", "other")]
        dev.kubectl(
            "apply", "-f-", stdin=as_list(*objects, servers.webhook(), servers.api_service())
        )
        assert "created" in try_guarded(dev.kubectl)
        dev.kubectl("delete", "pod/simulated")

        # One that cannot start counts too, or its webhook would let everything through.
        stuck = servers.pod("stuck", "server:1")
        stuck["spec"]["volumes"] = [{"name": "certs", "secret": {"secretName": "absent"}}]
        stuck["spec"]["containers"][0]["volumeMounts"] = [{"name": "certs", "mountPath": "/certs"}]
        dev.kubectl("apply", "-f-", stdin=as_list(stuck))
        until(lambda: "has no ready endpoint" in try_guarded(dev.kubectl), "a refusal")
        dev.kubectl("delete", "pod/stuck")

        real = servers.pod("real", "server:1", host="0.0.0.0")  # in its own network
        dev.kubectl("apply", "-f-", stdin=as_list(real))
        dev.kubectl("wait", "pod/real", "--for=condition=Ready", "--timeout=60s")
        assert "the real server says no" in try_guarded(dev.kubectl)
        servers.check_the_api_server_reaches(dev.kubectl, "real", 8443)

        # Another real pod reaches it by its name, from another namespace.
        dev.kubectl("create", "namespace", "other")
        dev.kubectl("config", "set-context", "--current", "--namespace=other")
        dev.kubectl("wait", "serviceaccount/default", "--for=create")
        assert json.loads(output_of(dev, shell_pod(CALL))) == {"from": "real"}
        dev.kubectl("config", "set-context", "--current", "--namespace=default")

        # With no pod left, it refuses as it would in a cluster, until a simulated one comes.
        dev.kubectl("delete", "pod/real")
        assert "has no ready endpoint" in try_guarded(dev.kubectl)
        dev.kubectl("apply", "-f-", stdin=as_list(servers.pod("simulated", "other")))
        until(lambda: "created" in try_guarded(dev.kubectl), "the webhook to be passed over")
        once = shell_pod("true") | {"metadata": {"name": "shell", "labels": {"app": "server"}}}
        dev.kubectl("create", "-f-", stdin=as_list(once))
        dev.kubectl("wait", "pod/shell", "--for=jsonpath={.status.phase}=Succeeded")
        until(lambda: "created" in try_guarded(dev.kubectl), "a pod that has ended not to count")

        # An endpoint that is not this machine's is not even tried. The host has no route there.
        endpoints = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": "far", "labels": {"kubernetes.io/service-name": "far"}},
            "addressType": "IPv4",
            "ports": [{"name": "", "port": 443}],
            "endpoints": [{"addresses": ["192.0.2.99"]}],
        }
        config = {"service": servers.SERVICE | {"name": "far"}}
        far = [servers.service("far", selector=None), servers.webhook("far", client_config=config)]
        dev.kubectl("apply", "-f-", stdin=as_list(endpoints, *far))
        until(lambda: "nothing off this machine" in try_guarded(dev.kubectl, "far"), "a refusal")


def test_a_claim_keeps_a_real_pods_files_and_simulated_pods_touch_no_disk(
    start, with_rules, tmp_path
):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"metadata": {"name": "data"}, "spec": claim}
    claim |= {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]
    with start(with_rules) as dev:
        dev.kubectl("create", "-f-", stdin=as_list(claim))
        assert output_of(dev, shell_pod("echo kept > /data/file", volumes=volumes)) == ""

        simulated = servers.pod("simulated", "other")
        simulated["spec"]["volumes"] = [
            {"name": "host", "hostPath": {"path": str(tmp_path / "made")}},
            {"name": "absent", "secret": {"secretName": "absent"}},
        ]
        mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("host", "absent")]
        simulated["spec"]["containers"][0]["volumeMounts"] = mounts
        real = servers.pod("real", "server:1", host="0.0.0.0")
        dev.kubectl("create", "-f-", stdin=as_list(simulated, real))
        dev.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=60s")
        assert not (tmp_path / "made").exists()
        assert len(list(tmp_path.glob("kept/state/pods/*"))) == 1

        # This real webhook would refuse what `dev` itself writes at its next start.
        for_services = servers.webhook("services")
        del for_services["webhooks"][0]["objectSelector"]
        for_services["webhooks"][0]["rules"][0]["resources"] = ["services"]
        dev.kubectl("create", "-f-", stdin=as_list(servers.service(), for_services))

    with start(with_rules) as dev:
        dev.kubectl("wait", "pod/real", "--for=jsonpath={..restartCount}=1", "--timeout=60s")
        dev.kubectl("wait", "pods", "--all", "--for=condition=Ready", "--timeout=60s")
        new_service = ("create", "service", "clusterip", "new", "--tcp=1")
        assert "the real server says no" in servers.outcome(dev.kubectl, *new_service)
        assert dev.kubectl("get", "pod/simulated", "-ojsonpath={..restartCount}") == "0"
        assert output_of(dev, shell_pod("cat /data/file", volumes=volumes)) == "kept\n"
        dev.kubectl("delete", "pvc/data")
        until(lambda: not list(tmp_path.glob("kept/volumes/*")), "the files to go")


def test_without_a_pod_network_real_pods_use_the_hosts_and_dev_says_so(start, with_rules):
    with start(with_rules, before="rm /dev/net/tun") as dev:
        assert "/dev/net/tun cannot be opened" in dev.output
        assert "share this machine's ports" in dev.output
        dev.kubectl(
            "apply", "-f-", stdin=as_list(servers.service(), servers.pod("real", "server:1"))
        )
        dev.kubectl("wait", "pod/real", "--for=condition=Ready", "--timeout=60s")
        servers.check_the_api_server_reaches(dev.kubectl, "real", 8443)
