"""The files that vknode mounts over a container's `/etc/hosts` and `/etc/resolv.conf`. This blocks.

`podspec/names.py` says what is in them. This module reads the host's own files for it, and stores
the results. A pod that is to have the host's resolver gets no `resolv.conf` from here. The
runtime's own follows the host's, and knows which servers its networks can reach.
Only a pod with a name server of its own always gets one.
"""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from vknode.contract.context import Context
from vknode.contract.pod import Container, Mount, Pod
from vknode.contract.run import Run
from vknode.podspec import names
from vknode.podspec.names import ResolvConf
from vknode.system.files import write_atomically

_HOSTS = "/etc/hosts"
_RESOLV_CONF = "/etc/resolv.conf"
# systemd-resolved listens at this loopback address, and lists the servers behind it in this file.
_SYSTEMD_STUB = "127.0.0.53"
_SYSTEMD_UPSTREAM = "/run/systemd/resolve/resolv.conf"
_NO_CLUSTER_DNS = "The node has no --cluster-dns, so the pod gets the host's resolver instead"
_NAME_LENGTH = 16


def etc_mounts(directory: Path, run: Run, pod: Pod, context: Context) -> list[Mount]:
    """Write the files into a directory, and return the mounts of those that `run` needs.

    A container needs none at a path where it mounts a volume of its own.
    """
    cluster_dns = pod._cluster_dns
    on_host = _is_on_host_network(pod, context)
    hosts_of_host = _read_if_present(_HOSTS) if on_host else None
    hosts = names.hosts_file(pod.manifest, cluster_dns.domain, pod._addresses, hosts_of_host)
    texts = {_HOSTS: hosts}

    if pod._name_server:
        cluster_dns = replace(cluster_dns, servers=(pod._name_server,))
        resolver_of_host = _host_resolv_conf_through(pod._name_server)
    else:
        resolver_of_host = _host_resolv_conf(reaches_loopback=on_host)
    resolver = names.resolv_conf(pod.manifest, cluster_dns, resolver_of_host)
    if pod._name_server or not names.has_host_resolver(pod.manifest, cluster_dns):
        texts[_RESOLV_CONF] = str(resolver.within_limits())

    if not directory.exists():  # so a pod is warned only once
        directory.mkdir()
        for reason, message in _warnings(pod, resolver, on_host=on_host):
            context.event(run.key, reason, message, warning=True)
    return _mounts_for(pod.container(run.container), directory, texts)


def _is_on_host_network(pod: Pod, context: Context) -> bool:
    """Say whether a pod asks for the host's network, or has been given an address of the host."""
    if pod.manifest["spec"].get("hostNetwork"):
        return True
    return not set(pod._addresses).isdisjoint(context.node_addresses)


def _host_resolv_conf(*, reaches_loopback: bool) -> ResolvConf:
    """Return the host's resolver, or the servers behind it if a pod could not reach it."""
    resolver = ResolvConf.parse(_read_if_present(_RESOLV_CONF))
    if list(resolver.servers) == [_SYSTEMD_STUB] and not reaches_loopback:
        return ResolvConf.parse(_read_if_present(_SYSTEMD_UPSTREAM))
    return resolver


def _host_resolv_conf_through(name_server: str) -> ResolvConf:
    """Return the host's resolver, with the pod's name server for any that it may not reach."""
    resolver = ResolvConf.parse(_read_if_present(_RESOLV_CONF))
    servers = []
    for server in resolver.servers:
        is_out_of_reach = server.startswith(("127.", "0.")) or ":" in server
        servers.append(name_server if is_out_of_reach else server)
    return replace(resolver, servers=servers or [name_server])


def _read_if_present(path: str) -> str:
    try:
        return Path(path).read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def _warnings(pod: Pod, wanted: ResolvConf, *, on_host: bool) -> Iterator[tuple[str, str]]:
    """Yield an Event's reason and message for each way in which a pod's resolver falls short."""
    lacks_cluster_dns = names.wants_cluster_dns(pod.manifest) and not pod._cluster_dns.servers
    if lacks_cluster_dns and not on_host and not pod._name_server:
        yield "MissingClusterDNS", _NO_CLUSTER_DNS
    kept = wanted.within_limits()
    if kept != wanted:
        lost_servers = wanted.servers[len(kept.servers) :]
        lost_searches = wanted.searches[len(kept.searches) :]
        lost = " ".join([*lost_servers, *lost_searches])
        yield "DNSConfigForming", f"resolv.conf has no room for {lost}"


def _mounts_for(container: Container, directory: Path, texts: dict[str, str]) -> list[Mount]:
    """Store and mount the texts, which are by path, except where the container has a mount."""
    taken = {os.path.normpath("/" + mount.path.lstrip("/")) for mount in container.mounts}
    security = container.manifest.get("securityContext", {})
    has_read_only_root = security.get("readOnlyRootFilesystem", False)
    mounts = []
    for path, text in texts.items():
        if path in taken:
            continue
        read_only = has_read_only_root and path == _RESOLV_CONF  # `hosts` always stays writable
        file = _store(directory, text)
        mounts.append(Mount(volume="", path=path, read_only=read_only, local_path=file))
    return mounts


def _store(directory: Path, text: str) -> Path:
    """Return a file that began with this text.

    It is named by the text, so that a pod's containers share it and their edits stay.
    """
    data = text.encode()
    file = directory / hashlib.sha256(data).hexdigest()[:_NAME_LENGTH]
    if not file.exists():
        write_atomically(file, data, mode=0o644)
    return file
