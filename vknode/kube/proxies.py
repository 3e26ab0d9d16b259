"""Which proxy leads to the API server, by kubectl's rules. `pool.py` connects through it."""

import os
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit

from vknode.kube.kubeconfig import Target

_HTTP_PORT = 80
_HTTPS_PORT = 443


def proxy_for(target: Target) -> str | None:
    """Return the URL of the proxy for a cluster, or None if it is reached directly.

    The cluster's own `proxy-url` comes first. Otherwise $HTTPS_PROXY or $HTTP_PROXY applies, unless
    the server is on loopback or $NO_PROXY excludes it.
    """
    own_proxy = target.cluster.get("proxy-url")
    if own_proxy:
        return str(own_proxy)
    server = urlsplit(target.server)
    default_port = _HTTPS_PORT if server.scheme == "https" else _HTTP_PORT
    port = server.port or default_port
    if target.on_loopback or _is_excluded(target.host, port):
        return None
    proxy = _variable(f"{server.scheme}_proxy")
    if not proxy:
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    return proxy


def _variable(name: str) -> str:
    """Return an environment variable, whose name may be in upper case or else in lower case."""
    value = os.environ.get(name.upper()) or os.environ.get(name, "")
    return value.strip()


def _is_excluded(host: str, port: int) -> bool:
    entries = [entry.strip() for entry in _variable("no_proxy").lower().split(",")]
    return any(_covers(entry, host, port) for entry in entries if entry)


def _covers(entry: str, host: str, port: int) -> bool:
    """Say whether an entry of $NO_PROXY stands for a server.

    An entry is `*`, a CIDR, or an address or a domain with or without a port.
    """
    if entry == "*":
        return True
    try:
        return ip_address(host) in ip_network(entry, strict=False)
    except ValueError:
        pass  # one of the two is a name, or the entry has a port
    name = entry.removesuffix(f":{port}").strip("[]").removeprefix("*")
    # A name with a leading dot equals no host, and so stands for the subdomains only.
    return host == name or host.endswith("." + name.removeprefix("."))
