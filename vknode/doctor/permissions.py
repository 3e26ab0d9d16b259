"""The rights that the agent needs, and whether it has them."""

from collections.abc import Iterator
from dataclasses import dataclass

from vknode.kube.client import Client
from vknode.plan import Plan

_LEASES = "leases.coordination.k8s.io"


@dataclass(frozen=True)
class Right:
    resource: str
    """As kubectl spells it: `resource.group/subresource`."""
    verbs: str
    namespace: str = ""
    name: str = ""
    field_selector: str = ""

    def __str__(self) -> str:
        where = f" in {self.namespace}" if self.namespace else ""
        return f"{self.verbs.replace(' ', ', ')} {self.resource}{where}"


SECRET_RIGHTS = (Right("secrets", "get"), Right("serviceaccounts/token", "create"))


def needed_rights(plan: Plan, *, as_node: bool) -> Iterator[Right]:
    """A node identity gains the right to read a pod's objects only once it has such a pod."""
    settings, names = plan.settings, plan.provider.node_names
    node = "" if names[1:] else names[0]  # a fleet needs each right for any name
    yield Right("nodes", "list watch create patch", name=node)
    yield Right("nodes/status", "patch", name=node)
    yield Right("pods", "list watch", field_selector=node and f"spec.nodeName={node}")
    yield Right("pods", "delete")
    yield Right("pods/status", "patch")
    yield Right("events", "create patch")
    yield Right("services", "get list watch")
    yield Right("tokenreviews.authentication.k8s.io", "create")
    yield Right("subjectaccessreviews.authorization.k8s.io", "create")
    if settings.rotate_server_certificates:
        yield Right("certificatesigningrequests.certificates.k8s.io", "create get")
    if not as_node:
        yield Right("configmaps", "get")
    if settings.enable_node_lease:
        yield Right(_LEASES, "get create update", "kube-node-lease", node)
    if settings.delete_node_on_exit:
        yield Right("nodes", "delete", name=node)
    if lease := plan.leader_lease:
        yield Right(_LEASES, "get list watch create update", lease.namespace, lease.name)


async def lacking(client: Client, right: Right) -> Right | None:
    """The part of `right` that we do not have."""
    whole, _, subresource = right.resource.partition("/")
    resource, _, group = whole.partition(".")
    selector = {"rawSelector": right.field_selector} if right.field_selector else None
    denied = []
    for verb in right.verbs.split():
        attributes = {
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": subresource,
            "namespace": right.namespace,
            "name": "" if verb == "create" else right.name,
            "fieldSelector": selector,
        }
        if not await client.may(attributes):
            denied.append(verb)
    return Right(right.resource, " ".join(denied), right.namespace) if denied else None
