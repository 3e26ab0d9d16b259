"""The check of the `docker` provider's engine: whether other hosts can reach its pods.

From version 28, Docker drops what other hosts send to a container's address on a bridge network,
unless that network was made with an option that leaves it open.
"""

from vknode.cli.doctor.finding import Finding
from vknode.providers.docker.config import DockerConfig
from vknode.providers.docker.engine import Engine

_FIRST_FILTERING_VERSION = 28
_GATEWAY_MODE = "com.docker.network.bridge.gateway_mode_ipv4"
_OPEN = "nat-unprotected"


async def routing_finding(config: DockerConfig) -> Finding | None:
    """Return a warning if the engine drops traffic from other hosts to a pod's address."""
    engine = Engine(config.host)
    try:
        about = await engine.call("GET", "/version")
        version = str(about["Version"])
        major, _, _ = version.partition(".")
        if not major.isdecimal() or int(major) < _FIRST_FILTERING_VERSION:
            return None
        network = await engine.find(f"/networks/{config.network}")
    finally:
        await engine.aclose()
    if not network or network["Driver"] != "bridge":
        return None
    options = network.get("Options") or {}
    if options.get(_GATEWAY_MODE) == _OPEN:
        return None
    text = f"Docker {version} drops what other hosts send to pods on the network {config.network}"
    fix = (
        f"if you route to pods, run `docker network create -o {_GATEWAY_MODE}={_OPEN} pods`"
        " and set `network: pods`"
    )
    return Finding("warn", "network", text, fix)
