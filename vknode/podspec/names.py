"""A pod's host name, `/etc/hosts` and `/etc/resolv.conf`, as a kubelet makes them.

These functions only compute the texts. `containers/volumes/` reads the host's own files, and
writes the pod's.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

from vknode.podspec.values import MAX_DNS_LABEL_LENGTH

# A kubelet cuts a resolv.conf down to these limits.
_MAX_SERVERS = 3
_MAX_SEARCHES = 32
_MAX_SEARCH_LINE = 2048

HOSTS_HEADING = "# Kubernetes-managed hosts file"
_LOOPBACK_ENTRIES = """\
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
"""


class HostsEntry(NamedTuple):
    """This is one line of a hosts file."""

    address: str
    names: tuple[str, ...]

    def line(self) -> str:
        return _hosts_entry(self.address, self.names)


@dataclass(frozen=True, slots=True)
class ClusterDNS:
    """This is the cluster's DNS, as `--cluster-dns` and `--cluster-domain` describe it."""

    servers: tuple[str, ...] = ()
    domain: str = "cluster.local"


@dataclass(frozen=True, slots=True)
class ResolvConf:
    """This is the content of a resolv.conf. Its `str` is the text of the file."""

    servers: Sequence[str] = ()
    searches: Sequence[str] = ()
    options: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read the text of a resolv.conf. As for a resolver, only its last `search` line counts."""
        servers: list[str] = []
        searches: list[str] = []
        options: list[str] = []
        for line in text.splitlines():
            match line.split():
                case ["nameserver", server, *_]:
                    servers.append(server)
                case ["search", *domains]:
                    searches = [domain.removesuffix(".") for domain in domains if domain != "."]
                case ["options", *more]:
                    options += more
        return cls(servers, searches, _last_of_each_name(options))

    def within_limits(self) -> Self:
        """Return a copy without the servers and search domains that a resolver would not read."""
        searches = self.searches[:_MAX_SEARCHES]
        # Each domain is counted with a space after it, which the last on the line does not have.
        line_lengths = accumulate(len(domain) + 1 for domain in searches)
        fitting = sum(length - 1 <= _MAX_SEARCH_LINE for length in line_lengths)
        return replace(self, servers=self.servers[:_MAX_SERVERS], searches=searches[:fitting])

    def __str__(self) -> str:
        lines = []
        if self.searches:
            lines.append(f"search {' '.join(self.searches)}\n")
        for server in self.servers:
            lines.append(f"nameserver {server}\n")
        if self.options:
            lines.append(f"options {' '.join(self.options)}\n")
        return "".join(lines)


def wants_cluster_dns(manifest: Mapping[str, Any]) -> bool:
    """Say whether a pod's `dnsPolicy` asks for the cluster's DNS servers."""
    spec = manifest["spec"]
    policy = spec.get("dnsPolicy", "ClusterFirst")
    if spec.get("hostNetwork"):
        return bool(policy == "ClusterFirstWithHostNet")
    return policy in ("ClusterFirst", "ClusterFirstWithHostNet")


def has_host_resolver(manifest: Mapping[str, Any], cluster: ClusterDNS) -> bool:
    """Say whether a pod's resolv.conf would only repeat the host's."""
    if manifest["spec"].get("dnsConfig"):
        return False
    return not _gets_cluster_dns(manifest, cluster)


def resolv_conf(manifest: Mapping[str, Any], cluster: ClusterDNS, host: ResolvConf) -> ResolvConf:
    """Return a pod's resolv.conf: what its `dnsPolicy` gives, with its `dnsConfig` added."""
    base = _resolv_conf_by_policy(manifest, cluster, host)
    dns_config = manifest["spec"].get("dnsConfig", {})
    own_options = [_option_text(option) for option in dns_config.get("options", ())]
    return ResolvConf(
        servers=_without_repeats([*base.servers, *dns_config.get("nameservers", ())]),
        searches=_without_repeats([*base.searches, *dns_config.get("searches", ())]),
        options=_last_of_each_name([*base.options, *own_options]),
    )


def hostname(manifest: Mapping[str, Any], cluster_domain: str) -> str:
    """Return a pod's host name, or the empty string if the pod has the host's."""
    spec = manifest["spec"]
    if spec.get("hostNetwork"):
        return ""
    names = _host_names(manifest, cluster_domain)
    if spec.get("setHostnameAsFQDN"):
        return names[0]
    return names[-1]


def hosts_file(
    manifest: Mapping[str, Any], cluster_domain: str, addresses: Sequence[str], host: str | None
) -> str:
    """Return the text of a pod's `/etc/hosts`.

    `host` is the text of the host's own file if the pod is on the host's network, and else None.
    """
    spec = manifest["spec"]
    if host is None:
        lines = [f"{HOSTS_HEADING}.\n", _LOOPBACK_ENTRIES]
    else:
        lines = [f"{HOSTS_HEADING} (host network).\n"]
        lines += [f"{line}\n" for line in host.splitlines()]

    if not spec.get("hostNetwork"):
        for address in addresses:
            lines.append(_hosts_entry(address, _host_names(manifest, cluster_domain)))

    aliases = spec.get("hostAliases")
    if aliases:
        lines.append("\n# Entries added by HostAliases.\n")
        for alias in aliases:
            lines.append(_hosts_entry(alias["ip"], alias.get("hostnames", ())))
    return "".join(lines)


def _gets_cluster_dns(manifest: Mapping[str, Any], cluster: ClusterDNS) -> bool:
    return bool(cluster.servers) and wants_cluster_dns(manifest)


def _resolv_conf_by_policy(
    manifest: Mapping[str, Any], cluster: ClusterDNS, host: ResolvConf
) -> ResolvConf:
    if manifest["spec"].get("dnsPolicy") == "None":
        return ResolvConf()
    if not _gets_cluster_dns(manifest, cluster):
        return host
    namespace = manifest["metadata"]["namespace"]
    in_cluster = [f"{namespace}.svc.{cluster.domain}", f"svc.{cluster.domain}", cluster.domain]
    # With this option, even a name such as `_http._tcp.web.default.svc` gets the search domains.
    return ResolvConf(cluster.servers, [*in_cluster, *host.searches], ["ndots:5"])


def _option_text(option: Mapping[str, str]) -> str:
    """Spell an option of a pod's `dnsConfig` as resolv.conf does."""
    if option.get("value"):
        return f"{option['name']}:{option['value']}"
    return option["name"]


def _without_repeats(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))


def _last_of_each_name(options: Iterable[str]) -> list[str]:
    """Return resolver options with each name once. A later value replaces an earlier one."""
    by_name = {}
    for option in options:
        name, _, _ = option.partition(":")
        by_name[name] = option
    return list(by_name.values())


def _host_names(manifest: Mapping[str, Any], cluster_domain: str) -> list[str]:
    """Return a pod's fully qualified name, if it has a subdomain, and then its short name."""
    spec = manifest["spec"]
    metadata = manifest["metadata"]
    if spec.get("hostnameOverride"):
        return [spec["hostnameOverride"]]
    wanted = str(spec.get("hostname") or metadata["name"])
    short = wanted[:MAX_DNS_LABEL_LENGTH].rstrip("-.")
    subdomain = spec.get("subdomain")
    if not subdomain:
        return [short]
    return [f"{short}.{subdomain}.{metadata['namespace']}.svc.{cluster_domain}", short]


def _hosts_entry(address: str, names: Iterable[str]) -> str:
    return "\t".join([address, *names]) + "\n"
