"""The alerts, on made-up series with promtool, and on real agents with Prometheus."""

import json
import re
import subprocess
from contextlib import suppress

import pytest

from tests.support.agents import ROOT, http_get, metric
from tests.support.deploy.chart import RULES, only, rendered
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port
from vknode.telemetry.metrics import REGISTRY


def test_alerts_use_only_metrics_that_exist():
    used = set(re.findall(r"vknode_\w+", " ".join(rule["expr"] for rule in RULES)))
    families = {family.name for family in REGISTRY.collect()}
    assert used
    assert {re.sub("_(total|bucket)$", "", name) for name in used} <= families


def test_each_alert_links_to_its_own_entry():
    headings = re.findall(r"^### (\w+)$", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert headings == [rule["alert"] for rule in RULES]
    for rule in RULES:
        link = f"docs/troubleshooting.md#{rule['alert'].lower()}"
        assert rule["annotations"]["runbook_url"] == link


@pytest.fixture
def prometheus(tmp_path):
    """Starts it with each release's PrometheusRule, hurried. That returns a query of the alerts."""
    port, servers = reserve_port(), []

    def summary(alert):
        labels = alert["labels"]
        fired = labels["alertname"], labels["job"], labels.get("node_name")
        return fired if alert["state"] == "firing" else "pending"

    def firing():
        with suppress(ConnectionError, ValueError):  # it is still starting
            groups = json.loads(http_get(port, "/api/v1/rules")[1])["data"]["groups"]
            alerts = (a for group in groups for rule in group["rules"] for a in rule["alerts"])
            if groups and all(rule["health"] == "ok" for g in groups for rule in g["rules"]):
                return set(map(summary, alerts))

    def start(ports_by_release):
        jobs, on = [], {"enabled": True}
        for release, ports in ports_by_release.items():
            objects = rendered(release, "ns", podMonitor=on, prometheusRule=on)
            rules = json.dumps(only("PrometheusRule", objects)["spec"])
            (tmp_path / f"{release}.rules").write_text(re.sub(r'"\d+m"', '"1s"', rules))
            (endpoint,) = only("PodMonitor", objects)["spec"]["podMetricsEndpoints"]
            targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
            job = endpoint["relabelings"][0]["replacement"]
            jobs.append({"job_name": job, "static_configs": targets})
        every = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
        config = {"global": every, "rule_files": ["*.rules"], "scrape_configs": jobs}
        (tmp_path / "prometheus.yml").write_text(json.dumps(config))
        flags = f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"
        servers.append(
            subprocess.Popen([tool_dir("prometheus") / "prometheus", *flags], cwd=tmp_path)
        )
        return firing

    yield start
    for server in servers:
        server.kill()
        server.wait()


def test_killing_each_kind_of_deployment_fires_the_right_alert(cluster, spawn_agent, prometheus):
    def spawn(name, **settings):
        access = {"kubeconfig": cluster.kubeconfig, "metrics_addr": "127.0.0.1:0"}
        return spawn_agent(node_name=name, **access, **settings)

    def port_of(agent):
        return agent.wait_logged("health.listening", 60)["port"]

    def expect(*alerts):
        until(lambda: firing() == set(alerts), f"these alerts and no others: {alerts}", 60)

    election = {"leader_elect": "true", "leader_elect_namespace": "default"}
    releases = {
        "one": [spawn("one")],
        "pair": [spawn("pair", **election), spawn("pair", **election)],
        "fleet": [spawn("fleet-0", nodes=3), spawn("fleet-1", nodes=3)],
    }
    firing = prometheus({name: list(map(port_of, agents)) for name, agents in releases.items()})
    expect()  # so every release has been scraped
    standby, leader = sorted(releases["pair"], key=lambda a: metric(port_of(a), "vknode_leader"))
    for victim in (releases["one"][0], standby, releases["fleet"][1]):
        victim.kill()
    expect(
        ("VknodeNoLeader", "ns/one", None),
        ("VknodeNoStandby", "ns/pair", "pair"),
        ("VknodeReplicaDown", "ns/fleet", "fleet-1"),
    )
    for victim in (leader, releases["fleet"][0]):
        victim.kill()
    expect(*(("VknodeNoLeader", f"ns/{name}", None) for name in releases))
