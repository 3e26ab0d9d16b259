"""The command line of Go's virtual-kubelet, given to vknode."""

import json
import os

from tests.support.agents import AgentProcess
from vknode.system import pki


def test_the_sample_pod_of_gos_virtual_kubelet_starts_an_agent(
    api, name, node_kubeconfig, space, tmp_path
):
    """Only the node's name, the paths and the ports differ from that pod's."""
    config = tmp_path / "cfg.json"
    config.write_text(json.dumps({name: {"cpu": "2", "memory": "32Gi", "pods": "128"}}))
    pair = pki.issue(name)
    (tmp_path / "crt.pem").write_bytes(pair.certificate_pem)
    (tmp_path / "key.pem").write_bytes(pair.key_pem)
    variables = {
        "APISERVER_CERT_LOCATION": str(tmp_path / "crt.pem"),
        "APISERVER_KEY_LOCATION": str(tmp_path / "key.pem"),
        "JAEGER_AGENT_ENDPOINT": "localhost:6831",
        "KUBELET_PORT": "0",
        "VKUBELET_POD_IP": "127.0.0.1",
        "KUBECONFIG": str(node_kubeconfig),
    }
    arguments = [
        *("--nodename", name),
        *("--provider", "mock"),
        *("--provider-config", str(config)),
        *("--startup-timeout", "10s"),
        *("--klog.v", "2"),
        "--klog.logtostderr",
        *("--log-level", "debug"),
        *("--trace-exporter", "jaeger"),
        "--trace-sample-rate=always",
    ]
    agent = AgentProcess(
        {"metrics_addr": "off"},
        tmp_path / "log",
        "/virtual-kubelet",
        arguments,
        env=os.environ | variables,
    )
    try:
        node = api.wait_ready(name)
        space.run()
        space.wait_ready()
    finally:
        agent.kill()
        print(agent.output)
    assert node["status"]["capacity"]["pods"] == "128"
    hints = {line["flag"]: line["hint"] for line in agent.logged("settings.ignored_flag")}
    assert len(hints) == 4
    assert "OTEL_EXPORTER_OTLP_ENDPOINT" in hints["--trace-exporter"]
