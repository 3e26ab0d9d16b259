"""A stand-in for kindnet, which is in no package. It runs on each real node.

It gives its own node's pods a network, and routes to the pods of every other Node. When the kernel
refuses a route, kindnet gives up on the Nodes after that one and soon crashes. This program carries
on, so that one failed test does not fail the rest, and the tests try the routes themselves.
"""

import json
import os
import socket
import ssl
import subprocess
import time
from pathlib import Path
from urllib.request import Request, urlopen

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_CNI_CONFIG = Path("/etc/cni/net.d/10-kindnet.conflist")
_PERIOD = 1


def route_commands(nodes, own_name):
    """Returns a command for each route that kindnet adds on the node `own_name`."""
    commands = []
    for node in nodes:
        pod_cidr = node["spec"].get("podCIDR")
        if node["metadata"]["name"] == own_name or not pod_cidr:
            continue
        for entry in node["status"].get("addresses", []):
            if entry["type"] == "InternalIP":
                commands.append(["ip", "route", "replace", pod_cidr, "via", entry["address"]])
    return commands


def _list_nodes():
    request = Request(
        f"https://{os.environ['KUBERNETES_SERVICE_HOST']}/api/v1/nodes",
        headers={"Authorization": f"Bearer {(_ACCOUNT / 'token').read_text()}"},
    )
    tls = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
    with urlopen(request, context=tls, timeout=5) as response:
        return json.load(response)["items"]


def _write_cni_config(pod_cidr):
    ipam = {"type": "host-local", "subnet": pod_cidr, "routes": [{"dst": "0.0.0.0/0"}]}
    config = {"cniVersion": "0.4.0", "name": "kindnet", "plugins": [{"type": "ptp", "ipam": ipam}]}
    draft = _CNI_CONFIG.with_suffix(".draft")
    draft.write_text(json.dumps(config))
    draft.rename(_CNI_CONFIG)


def _sync(nodes):
    own_name = socket.gethostname()
    (own,) = (node for node in nodes if node["metadata"]["name"] == own_name)
    if "podCIDR" in own["spec"] and not _CNI_CONFIG.exists():
        _write_cni_config(own["spec"]["podCIDR"])
    for command in route_commands(nodes, own_name):
        subprocess.run(command)


def main():
    while True:
        try:
            nodes = _list_nodes()
        except OSError as error:  # until kube-proxy has made the Service work
            print(f"cannot list Nodes: {error}", flush=True)
        else:
            _sync(nodes)
        time.sleep(_PERIOD)


if __name__ == "__main__":
    main()
