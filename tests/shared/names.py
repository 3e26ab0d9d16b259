"""A pod gets the host name, the hosts file and the resolver that its spec asks for."""

import socket
from pathlib import Path

from tests.support.waiting import until

SHOW = "hostname; echo $HOSTNAME; cat /etc/hosts /etc/resolv.conf"


def servers(text):
    return [line.split()[1] for line in text.splitlines() if line.startswith("nameserver")]


def test_a_pod_gets_the_clusters_dns_its_full_name_and_its_aliases(host):
    host.start({"cluster_dns": "127.0.0.10,127.0.0.11", "cluster_domain": "k.test"})
    shown = host.output(
        host.sh(SHOW),
        hostname="h",
        subdomain="s",
        setHostnameAsFQDN=True,
        hostAliases=[{"ip": "127.0.0.9", "hostnames": ["a", "b"]}],
        dnsConfig={"nameservers": ["127.0.0.12", "127.0.0.13"], "options": [{"name": "edns0"}]},
    )
    lines, domain = shown.splitlines(), f"{host.space.name}.svc.k.test"
    assert lines[:2] == [f"h.s.{domain}"] * 2
    assert {f"127.0.0.1\th.s.{domain}\th", "127.0.0.9\ta\tb"} <= set(lines)
    assert f"search {domain} svc.k.test k.test" in shown
    assert servers(shown) == ["127.0.0.10", "127.0.0.11", "127.0.0.12"]
    assert lines[-1] == "options ndots:5 edns0"
    assert "127.0.0.13" in until(lambda: host.space.events("DNSConfigForming"), "it")[0]["message"]
    assert not host.space.events("MissingClusterDNS")


def test_without_cluster_dns_a_pod_on_the_hosts_network_has_its_resolver(host):
    shown = host.output(host.sh(SHOW), initContainers=[host.sh("true", "init")])
    assert servers(shown) == servers(Path("/etc/resolv.conf").read_text())
    assert Path("/etc/hosts").read_text() in shown
    assert not host.space.events("MissingClusterDNS")


def test_a_host_network_pod_has_the_hosts_name(host):
    host.start({"cluster_dns": "127.0.0.10"}, allowHostNamespaces=True)
    shown = host.output(host.sh(SHOW), hostNetwork=True, hostname="unused")
    assert shown.splitlines()[:2] == [socket.gethostname()] * 2
    assert "127.0.0.10" not in servers(shown)


def test_a_full_name_that_is_too_long_holds_the_pod(host):
    host.run(host.idler(), hostname="h" * 63, subdomain="s", setHostnameAsFQDN=True)
    events = until(lambda: host.space.events("FailedCreatePodSandBox"), "the Warning")
    assert "longer than 64" in events[0]["message"]
