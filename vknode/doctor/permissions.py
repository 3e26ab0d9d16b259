"""The RBAC permissions that the agent needs, and whether it has them."""

from collections.abc import Iterator
from dataclasses import dataclass

from vknode.kube.client import Client
from vknode.plan import Plan

_LEASES = "leases.coordination.k8s.io"


@dataclass(frozen=True)
class Permission:
    resource: str
    """As kubectl spells it: `resource.group/subresource`."""
    verbs: str
    namespace: str = ""
    name: str = ""
    field_selector: str = ""

    def __str__(self) -> str:
        where = f" in {self.namespace}" if self.namespace else ""
        return f"{self.verbs.replace(' ', ', ')} {self.resource}{where}"


SECRET_PERMISSIONS = (Permission("secrets", "get"), Permission("serviceaccounts/token", "create"))


def required_permissions(plan: Plan, *, as_node: bool) -> Iterator[Permission]:
    """A node identity may read a pod's objects only once the pod is bound to its node."""
    settings, names = plan.settings, plan.provider.node_names
    node = names[0] if len(names) == 1 else ""  # a fleet needs each permission for any name
    yield Permission("nodes", "list watch create patch" if names else "list watch", name=node)
    yield Permission("nodes/status", "patch", name=node)
    yield Permission("pods", "list watch", field_selector=node and f"spec.nodeName={node}")
    yield Permission("pods", "delete")
    yield Permission("pods/status", "patch")
    yield Permission("events", "create patch")
    yield Permission("services", "get list watch")
    yield Permission("tokenreviews.authentication.k8s.io", "create")
    yield Permission("subjectaccessreviews.authorization.k8s.io", "create")
    if settings.rotate_server_certificates:
        yield Permission("certificatesigningrequests.certificates.k8s.io", "create get")
    if not as_node:
        yield Permission("configmaps", "get")
    if not as_node and getattr(plan.provider.cls, "local_volumes", False):
        yield Permission("persistentvolumeclaims", "get")
        yield Permission("persistentvolumes", "get")
    if settings.enable_node_lease:
        yield Permission(_LEASES, "get create update", "kube-node-lease", node)
    if settings.delete_node_on_exit:
        yield Permission("nodes", "delete", name=node)
    if lease := plan.leader_lease:
        yield Permission(_LEASES, "get list watch create update", lease.namespace, lease.name)


async def denied_part(client: Client, permission: Permission) -> Permission | None:
    """The verbs of `permission` that the API server denies, or None if it allows them all."""
    whole, _, subresource = permission.resource.partition("/")
    resource, _, group = whole.partition(".")
    selector = {"rawSelector": permission.field_selector} if permission.field_selector else None
    denied = []
    for verb in permission.verbs.split():
        attributes = {
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": subresource,
            "namespace": permission.namespace,
            "name": "" if verb == "create" else permission.name,
            "fieldSelector": selector,
        }
        if not await client.is_allowed(attributes):
            denied.append(verb)
    return (
        Permission(permission.resource, " ".join(denied), permission.namespace) if denied else None
    )
