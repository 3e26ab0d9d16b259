"""The alerts, on made-up series with promtool, and on real agents with Prometheus."""

import json
import re
import subprocess
from contextlib import suppress

import pytest
import yaml

from tests.deploy.chart import only, rendered
from tests.deploy.cluster import DEPLOY
from tests.support.agents import ROOT, http_get, metric
from tests.support.tools import cached, tool_dir
from tests.support.waiting import until
from vknode.local.ports import reserve_port
from vknode.telemetry.metrics import REGISTRY

pytestmark = pytest.mark.slow

RULES = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
UP, DIES = "1x40", "1x9 stale"  # a sample a minute


def agent(instance, node, *, alive=UP, leads=None, elects="false"):
    info = f'vknode_agent_info{{instance="{instance}",node_name="{node}",leader_elect="{elects}"}}'
    return {info: alive, f'vknode_leader{{instance="{instance}"}}': leads or alive}


def single(series):
    return agent("a", "n") | series


STANDBY = agent("b", "n", leads="0x40", elects="true")
CASES = {  # the series, and what fires at minute 30
    "one agent": (single({'vknode_nodes{ready="false"}': "0x40"}), []),
    "it dies": (agent("a", "n", alive=DIES), ["NoLeader"]),
    "it is replaced": (agent("a", "n", alive=DIES) | agent("b", "n", alive="_x10 1x30"), []),
    "an election": (agent("a", "n", elects="true") | STANDBY, []),
    "the standby takes over": (
        agent("a", "n", alive=DIES, elects="true")
        | agent("b", "n", leads="0x9 1x30", elects="true"),
        ["NoStandby"],
    ),
    "nobody wins": (agent("a", "n", leads="0x40", elects="true") | STANDBY, ["NoLeader"]),
    "a fleet": (agent("a", "n-0") | agent("b", "n-1"), []),
    "a replica dies": (agent("a", "n-0") | agent("b", "n-1", alive=DIES), ["ReplicaDown"]),
    "all die": (agent("a", "n-0", alive=DIES) | agent("b", "n-1", alive=DIES), ["NoLeader"]),
    "a lease ages": (single({"vknode_lease_age_seconds{}": "5x29 35"}), ["LeaseStale"]),
    "nodes join": (single({'vknode_nodes{ready="false"}': "0x27 900x2"}), []),
    "nodes stay out": (single({'vknode_nodes{ready="false"}': "3x40"}), ["NodesNotReady"]),
    "some pings fail": (
        single({f'vknode_pings_total{{result="{r}"}}': "0+3x40" for r in ("failure", "success")}),
        [],
    ),
    "all pings fail": (single({'vknode_pings_total{result="failure"}': "0+6x40"}), ["BackEndDown"]),
    "a call fails once": (single({"vknode_provider_call_errors_total{}": "0x20 1x20"}), []),
    "calls fail": (single({"vknode_provider_call_errors_total{}": "0+1x40"}), ["ProviderErrors"]),
    "writes fail": (
        single({'vknode_status_write_errors_total{kind="Pod"}': "0+1x40"}),
        ["StatusWritesFailing"],
    ),
    "conflicts": (single({'vknode_api_requests_total{code="409"}': "0+1x40"}), []),
    "refusals": (single({'vknode_api_requests_total{code="403"}': "0+1x40"}), ["ApiErrors"]),
    "a slow loop": (
        single(
            {
                f'vknode_event_loop_lag_seconds_bucket{{le="{limit}"}}': f"0+{count}x40"
                for limit, count in {"1": 5, "5": 10, "+Inf": 10}.items()
            }
        ),
        ["EventLoopSlow"],
    ),
}


def unpack_promtool(directory):
    """conda-forge lacks it, and installing Debian's package would start a server."""
    script = "apt-get download prometheus && dpkg --extract prometheus_*.deb ."
    subprocess.run(["sh", "-c", script], cwd=directory, check=True, timeout=300)


@pytest.mark.containers
def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    def case(name, series, alerts):
        return {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": labels.replace("{", '{job="vknode",'), "values": values}
                for labels, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Vknode{alert}"}}', "value": 1} for alert in alerts
                    ],
                }
            ],
        }

    tests = [case(name, *facts) for name, facts in CASES.items()]
    (file := tmp_path / "test.json").write_text(
        json.dumps({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": tests})
    )
    command = [cached("promtool", unpack_promtool) / "usr/bin/promtool", "test", "rules", file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    tested = {f"Vknode{alert}" for _, alerts in CASES.values() for alert in alerts}
    assert tested == {rule["alert"] for rule in RULES}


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
