"""A pod's host name, `/etc/hosts` and `/etc/resolv.conf`, as a kubelet makes them. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

from vknode.contract.pod import ClusterDNS

_MAX_SERVERS, _MAX_SEARCHES, _MAX_SEARCH_LINE = 3, 32, 2048
_LOOPBACK = """\
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
"""


@dataclass(frozen=True, slots=True)
class ResolvConf:
    servers: Sequence[str] = ()
    searches: Sequence[str] = ()
    options: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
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
        return cls(servers, searches, _last_by_name(options))

    def within_limits(self) -> Self:
        """Without the servers and search domains that a resolver would not read."""
        searches = self.searches[:_MAX_SEARCHES]
        lengths = accumulate(len(domain) + 1 for domain in searches)
        count = sum(length - 1 <= _MAX_SEARCH_LINE for length in lengths)
        return replace(self, servers=self.servers[:_MAX_SERVERS], searches=searches[:count])

    def __str__(self) -> str:
        lines = [
            ("search", self.searches),
            *(("nameserver", [server]) for server in self.servers),
            ("options", self.options),
        ]
        return "".join(f"{key} {' '.join(words)}\n" for key, words in lines if words)


def wants_cluster_dns(pod: Mapping[str, Any]) -> bool:
    policy = pod["spec"].get("dnsPolicy", "ClusterFirst")
    if pod["spec"].get("hostNetwork"):
        return bool(policy == "ClusterFirstWithHostNet")
    return policy in ("ClusterFirst", "ClusterFirstWithHostNet")


def has_host_resolver(pod: Mapping[str, Any], cluster: ClusterDNS) -> bool:
    """Whether `resolv_conf` would only repeat the host's."""
    return not (pod["spec"].get("dnsConfig") or (cluster.servers and wants_cluster_dns(pod)))


def resolv_conf(pod: Mapping[str, Any], cluster: ClusterDNS, host: ResolvConf) -> ResolvConf:
    """What the pod's `dnsPolicy` gives, with its `dnsConfig` added."""
    base, own = host, pod["spec"].get("dnsConfig", {})
    if pod["spec"].get("dnsPolicy") == "None":
        base = ResolvConf()
    elif cluster.servers and wants_cluster_dns(pod):
        prefixes = (f"{pod['metadata']['namespace']}.svc.", "svc.", "")
        searches = [*(prefix + cluster.domain for prefix in prefixes), *host.searches]
        base = ResolvConf(cluster.servers, searches, ["ndots:5"])
    options = (
        f"{option['name']}:{option['value']}" if option.get("value") else option["name"]
        for option in own.get("options", ())
    )
    return ResolvConf(
        list(dict.fromkeys([*base.servers, *own.get("nameservers", ())])),
        list(dict.fromkeys([*base.searches, *own.get("searches", ())])),
        _last_by_name([*base.options, *options]),
    )


def hostname(pod: Mapping[str, Any], cluster_domain: str) -> str:
    """Empty for a pod that has the host's."""
    if pod["spec"].get("hostNetwork"):
        return ""
    return _names(pod, cluster_domain)[0 if pod["spec"].get("setHostnameAsFQDN") else -1]


def hosts_file(
    pod: Mapping[str, Any], cluster_domain: str, addresses: Sequence[str], host: str | None
) -> str:
    """`host` is the host's own file, for a pod that is on its network."""

    def parts() -> Iterator[str]:
        if host is None:
            yield f"# Kubernetes-managed hosts file.\n{_LOOPBACK}"
        else:
            yield "# Kubernetes-managed hosts file (host network).\n"
            yield from (f"{line}\n" for line in host.splitlines())
        if not pod["spec"].get("hostNetwork"):
            yield from (_entry(address, _names(pod, cluster_domain)) for address in addresses)
        if aliases := pod["spec"].get("hostAliases"):
            yield "\n# Entries added by HostAliases.\n"
            yield from (_entry(alias["ip"], alias.get("hostnames", ())) for alias in aliases)

    return "".join(parts())


def _names(pod: Mapping[str, Any], cluster_domain: str) -> list[str]:
    """The fully qualified name, if the pod has a subdomain, and then the short one."""
    spec, metadata = pod["spec"], pod["metadata"]
    short = str(spec.get("hostname") or metadata["name"])[:63].rstrip("-.")
    if not (subdomain := spec.get("subdomain")):
        return [short]
    return [f"{short}.{subdomain}.{metadata['namespace']}.svc.{cluster_domain}", short]


def _entry(address: str, names: Iterable[str]) -> str:
    return "\t".join([address, *names]) + "\n"


def _last_by_name(options: Iterable[str]) -> list[str]:
    return list({option.partition(":")[0]: option for option in options}.values())
