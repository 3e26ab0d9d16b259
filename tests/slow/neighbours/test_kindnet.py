"""The type of the node's address, beside kind's network plugin. tests/kind has the real cluster."""

from tests.support.neighbours import add_kindnet, wait_for_addresses


def test_beside_kindnet_the_address_is_external_and_follows_the_agent(cluster, name, start_agent):
    api = cluster.api

    def expect(addresses, **settings):
        agent = start_agent(kubeconfig=cluster.kubeconfig, **settings)
        wait_for_addresses(api, name, addresses)
        agent.stop()

    expect([("InternalIP", "127.0.0.1")])
    add_kindnet(api, "real")
    expect([("ExternalIP", "127.0.0.1")])
    expect([("ExternalIP", "127.0.0.2")], node_ip="127.0.0.2")
    expect([("InternalIP", "127.0.0.1")], node_address_type="Internal")


def test_a_node_identity_notices_kindnet_by_the_pod_that_lands_on_it(cluster, name, start_agent):
    kubeconfig = cluster.kubeconfig_for(f"system:node:{name}", groups=["system:nodes"])
    start_agent(kubeconfig=kubeconfig)
    wait_for_addresses(cluster.api, name, [("InternalIP", "127.0.0.1")])
    add_kindnet(cluster.api, name)
    wait_for_addresses(cluster.api, name, [("ExternalIP", "127.0.0.1")])
