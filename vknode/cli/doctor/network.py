"""The checks of the pod network: whether the back end can make one, and the agent may serve it."""

from collections.abc import AsyncIterator

from vknode.backend.hosted import HostedProvider
from vknode.cli.doctor.finding import Finding
from vknode.cli.doctor.permissions import Permission, denied_part
from vknode.contract.network import NetworkConfig
from vknode.kube.client import Client
from vknode.services.controller import PERMISSION_FIX

_SLICES = Permission("endpointslices.discovery.k8s.io", "list watch create update delete")


async def network_findings(
    config: NetworkConfig, provider: HostedProvider, client: Client
) -> AsyncIterator[Finding]:
    """Try to make a pod's network, if the config or a pod can ask for one."""
    is_default = config.network == "pod"
    if not is_default and not config._pods_choose_network:
        return
    lack = await provider.client.why_no_pod_network()
    if lack and is_default:
        text = f"pods will wait, since they cannot have a network of their own: {lack}"
        yield Finding("FAIL", "network", text, "mend that, or set `network: host`")
    elif lack:
        text = f"a pod that asks for a network of its own will wait: {lack}"
        yield Finding("warn", "network", text, "mend that, if Services are to reach pods")
    else:
        yield Finding("ok", "network", "each pod can have its own")

    denied = await denied_part(client, _SLICES)
    if denied:
        text = f"the agent cannot {denied}, so no Service will reach a pod"
        # Where pods only may ask for a network, many a site does without that on purpose.
        yield Finding("warn" if is_default else "ok", "permissions", text, PERMISSION_FIX)
