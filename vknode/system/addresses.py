"""Telling this machine's own addresses from those of others."""

import socket
from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Say whether a host is `localhost` or a loopback address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_local(address: str) -> bool:
    """Say whether an IP address is this machine's. No packet is sent to find that out."""
    if is_loopback(address):
        return True
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # which only chooses a route, and with it a source
            source: str = probe.getsockname()[0]
    except OSError:
        return False
    return ip_address(source) == ip_address(address)
