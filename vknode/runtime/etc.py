"""The files that vknode mounts over a container's `/etc/hosts` and `/etc/resolv.conf`."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from vknode.contract.context import Context
from vknode.contract.pod import Mount, Pod
from vknode.contract.run import Run
from vknode.runtime import names
from vknode.runtime.names import ResolvConf

_HOSTS, _RESOLV_CONF = "/etc/hosts", "/etc/resolv.conf"
_SYSTEMD_STUB, _SYSTEMD_UPSTREAM = "127.0.0.53", "/run/systemd/resolve/resolv.conf"
_NO_CLUSTER_DNS = "The node has no --cluster-dns, so the pod gets the host's resolver instead"


def etc_mounts(directory: Path, run: Run, pod: Pod, context: Context) -> list[Mount]:
    """Write the files, and return the mounts of those that `run` has no volume for. This blocks.

    A pod that is to have the host's resolver gets no `resolv.conf` from here. The runtime's own
    follows the host's, and knows which servers its networks can reach.
    """
    addresses, cluster = pod._addresses, pod._cluster_dns
    on_host = pod.manifest["spec"].get("hostNetwork") or {*addresses} & {*context.node_addresses}
    hosts = _read(_HOSTS) if on_host else None
    texts = {_HOSTS: names.hosts_file(pod.manifest, cluster.domain, addresses, hosts)}
    host = _host_resolv_conf(reaches_loopback=bool(on_host))
    wanted = names.resolv_conf(pod.manifest, cluster, host)
    if not names.has_host_resolver(pod.manifest, cluster):
        texts[_RESOLV_CONF] = str(wanted.within_limits())
    if not directory.exists():
        directory.mkdir()
        for reason, message in _warnings(pod, wanted, on_host=bool(on_host)):
            context.event(run.key, reason, message, warning=True)
    container = pod.container(run.container)
    taken = {os.path.normpath(f"/{mount.path.lstrip('/')}") for mount in container.mounts}
    sealed = container.manifest.get("securityContext", {}).get("readOnlyRootFilesystem", False)
    return [
        Mount(
            volume="",
            path=path,
            read_only=sealed and path == _RESOLV_CONF,
            local_path=_stored(directory, text),
        )
        for path, text in texts.items()
        if path not in taken
    ]


def _warnings(pod: Pod, wanted: ResolvConf, *, on_host: bool) -> Iterator[tuple[str, str]]:
    if names.wants_cluster_dns(pod.manifest) and not (pod._cluster_dns.servers or on_host):
        yield "MissingClusterDNS", _NO_CLUSTER_DNS
    if (kept := wanted.within_limits()) != wanted:
        lost = [*wanted.servers[len(kept.servers) :], *wanted.searches[len(kept.searches) :]]
        yield "DNSConfigForming", f"resolv.conf has no room for {' '.join(lost)}"


def _host_resolv_conf(*, reaches_loopback: bool) -> ResolvConf:
    host = ResolvConf.parse(_read(_RESOLV_CONF))
    if list(host.servers) == [_SYSTEMD_STUB] and not reaches_loopback:
        return ResolvConf.parse(_read(_SYSTEMD_UPSTREAM))
    return host


def _read(path: str) -> str:
    try:
        return Path(path).read_text("utf-8", "replace")
    except FileNotFoundError:
        return ""


def _stored(directory: Path, text: str) -> Path:
    """Named by its content, so that a pod's containers share it and their edits stay."""
    file = directory / hashlib.sha256(text.encode()).hexdigest()[:16]
    if not file.exists():
        (partial := directory / "partial").write_bytes(text.encode())
        partial.chmod(0o644)
        partial.replace(file)
    return file
