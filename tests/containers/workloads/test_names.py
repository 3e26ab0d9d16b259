from tests.shared.names import *  # noqa: F403
from tests.support.waiting import until


def test_without_cluster_dns_a_pod_with_its_own_network_gets_one_warning(bridged):
    bridged.start(network="bridge")
    bridged.output(bridged.sh("true"), initContainers=[bridged.sh("true", "init")])
    (event,) = until(lambda: bridged.space.events("MissingClusterDNS"), "the Warning")
    assert (event["type"], event["count"]) == ("Warning", 1)
