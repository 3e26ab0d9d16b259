"""The alerts, on made-up series with promtool, and on real agents with Prometheus."""

import json
import subprocess

from tests.support.deploy.chart import RULES
from tests.support.deploy.cluster import DEPLOY
from tests.support.tools import cached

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
