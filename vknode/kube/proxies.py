"""Which proxy leads to the API server, by kubectl's rules."""

import os
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from vknode.kube.kubeconfig import Target


def proxy_for(target: Target) -> str | None:
    """The cluster's `proxy-url`, else $HTTPS_PROXY or $HTTP_PROXY unless $NO_PROXY excludes it."""
    if own := target.cluster.get("proxy-url"):
        return str(own)
    server = urlsplit(target.server)
    port = server.port or (443 if server.scheme == "https" else 80)
    excluded = (entry.strip() for entry in _variable("no_proxy").lower().split(","))
    if target.on_loopback or any(_covers(entry, target.host, port) for entry in excluded if entry):
        return None
    if proxy := _variable(f"{server.scheme}_proxy"):
        return proxy if "://" in proxy else f"http://{proxy}"
    return None


def _variable(name: str) -> str:
    return (os.environ.get(name.upper()) or os.environ.get(name, "")).strip()


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, a CIDR, or an address or a domain with or without a port."""
    try:
        return ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        name = entry.removesuffix(f":{port}").strip("[]").removeprefix("*")
    # A leading dot stands for the subdomains only.
    return entry == "*" or host == name or host.endswith("." + name.removeprefix("."))
