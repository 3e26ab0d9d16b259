import pytest

from vknode.podspec.names import (
    ClusterDNS,
    ResolvConf,
    has_host_resolver,
    hostname,
    hosts_file,
    resolv_conf,
)

CLUSTER = ClusterDNS(("192.0.2.10",), "k.test")
HOST = ResolvConf.parse(
    "# note\nsearch old\nnameserver 192.0.2.1\nsearch lan. .\noptions ndots:1\noptions rotate\n"
)
OF_CLUSTER = "search ns.svc.k.test svc.k.test k.test lan\nnameserver 192.0.2.10\noptions ndots:5\n"
OF_HOST = "search lan\nnameserver 192.0.2.1\noptions ndots:1 rotate\n"


def pod(name="p", **spec):
    return {"metadata": {"namespace": "ns", "name": name}, "spec": spec}


@pytest.mark.parametrize(
    ("policy", "host_network", "cluster", "expected"),
    [
        ("ClusterFirst", False, CLUSTER, OF_CLUSTER),
        ("ClusterFirst", True, CLUSTER, OF_HOST),
        ("ClusterFirst", False, ClusterDNS(), OF_HOST),
        ("ClusterFirstWithHostNet", True, CLUSTER, OF_CLUSTER),
        ("Default", False, CLUSTER, OF_HOST),
    ],
)
def test_the_policy_chooses_the_resolver(policy, host_network, cluster, expected):
    manifest = pod(dnsPolicy=policy, hostNetwork=host_network)
    assert str(resolv_conf(manifest, cluster, HOST)) == expected
    assert has_host_resolver(manifest, cluster) == (expected == OF_HOST)


def test_a_dns_config_adds_without_repeats_and_replaces_options_by_name():
    options = [{"name": "ndots", "value": "2"}, {"name": "edns0"}]
    own = {"nameservers": ["192.0.2.1", "192.0.2.2"], "searches": ["a", "lan"], "options": options}
    assert resolv_conf(pod(dnsPolicy="Default", dnsConfig=own), CLUSTER, HOST) == ResolvConf(
        ["192.0.2.1", "192.0.2.2"], ["lan", "a"], ["ndots:2", "rotate", "edns0"]
    )
    alone = resolv_conf(pod(dnsPolicy="None", dnsConfig=own), CLUSTER, HOST)
    assert (alone.searches, alone.options) == (["a", "lan"], ["ndots:2", "edns0"])


@pytest.mark.parametrize(("length", "kept"), [(1, 32), (227, 8), (682, 3), (683, 2)])
def test_what_a_resolver_would_not_read_is_left_out(length, kept):
    cut = ResolvConf(list("abcd"), ["x" * length] * 40).within_limits()
    assert (cut.servers, len(cut.searches)) == (list("abc"), kept)


@pytest.mark.parametrize(
    ("manifest", "expected"),
    [
        (pod("a" * 62 + "-b"), "a" * 62),
        (pod(hostname="h", subdomain="s"), "h"),
        (pod(hostname="h", subdomain="s", setHostnameAsFQDN=True), "h.s.ns.svc.k.test"),
        (pod(setHostnameAsFQDN=True), "p"),
        (pod(hostname="h", hostNetwork=True), ""),
    ],
)
def test_host_names(manifest, expected):
    assert hostname(manifest, "k.test") == expected


def test_on_the_hosts_network_its_entries_stay():
    manifest = pod(hostNetwork=True, hostAliases=[{"ip": "192.0.2.7", "hostnames": ["a", "b"]}])
    text = hosts_file(manifest, "k.test", ["192.0.2.5"], "192.0.2.6 nas")
    entries = [line for line in text.splitlines() if line[:1].isdigit()]
    assert entries == ["192.0.2.6 nas", "192.0.2.7\ta\tb"]
