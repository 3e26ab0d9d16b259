"""The RBAC permissions that the agent needs, and whether it has them.

Each permission is as narrow as the settings allow, so that a node's own identity passes, which may
touch only its own Node, Lease and pods. `checks.py` turns what is denied into findings.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vknode.kube.client import Client
from vknode.kube.objects import Object
from vknode.plan import Plan

_LEASES = "leases.coordination.k8s.io"


@dataclass(frozen=True)
class Permission:
    """This is the right to use some verbs on a resource. A field that is empty means any."""

    resource: str
    """The resource is spelled as for kubectl: `resource.group/subresource`."""
    verbs: str
    """The verbs are separated by spaces."""
    namespace: str = ""
    name: str = ""
    field_selector: str = ""

    def __str__(self) -> str:
        where = f" in {self.namespace}" if self.namespace else ""
        return f"{self.verbs.replace(' ', ', ')} {self.resource}{where}"


SECRET_PERMISSIONS = (Permission("secrets", "get"), Permission("serviceaccounts/token", "create"))
"""An agent runs without these, but pods that need a Secret or a token then wait."""


def required_permissions(plan: Plan, *, as_node: bool) -> Iterator[Permission]:
    """Yield the permissions without which an agent with this plan cannot work.

    `as_node` is for a node's identity. That may read a pod's objects only once the pod is bound to
    its node, so those permissions cannot be checked beforehand.
    """
    settings = plan.settings
    names = plan.provider.node_names  # there are none if others create the Nodes
    node = names[0] if len(names) == 1 else ""  # a fleet needs each permission for any name
    node_verbs = "list watch create patch" if names else "list watch"
    on_node = f"spec.nodeName={node}" if node else ""

    yield Permission("nodes", node_verbs, name=node)
    yield Permission("nodes/status", "patch", name=node)
    yield Permission("pods", "list watch", field_selector=on_node)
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
    provider = plan.provider.cls
    if not as_node and (provider._mounts_claims or getattr(provider, "local_volumes", False)):
        yield Permission("persistentvolumeclaims", "get")
        yield Permission("persistentvolumes", "get")
    if not as_node and any(group.devices for group in settings.node_groups):
        yield Permission("resourceslices.resource.k8s.io", "list create update delete")
    if settings.enable_node_lease:
        yield Permission(_LEASES, "get create update", "kube-node-lease", node)
    if settings.delete_node_on_exit:
        yield Permission("nodes", "delete", name=node)
    lease = plan.leader_lease
    if lease:
        yield Permission(_LEASES, "get list watch create update", lease.namespace, lease.name)


async def denied_part(client: Client, permission: Permission) -> Permission | None:
    """Return the part of a permission that the API server denies, or None if it allows all."""
    denied = []
    for verb in permission.verbs.split():
        if not await client.is_allowed(_resource_attributes(permission, verb)):
            denied.append(verb)
    if not denied:
        return None
    return Permission(permission.resource, " ".join(denied), permission.namespace)


def _resource_attributes(permission: Permission, verb: str) -> Object:
    """Describe one verb of a permission as an access review needs it."""
    resource_and_group, _, subresource = permission.resource.partition("/")
    resource, _, group = resource_and_group.partition(".")
    selector = {"rawSelector": permission.field_selector} if permission.field_selector else None
    name = "" if verb == "create" else permission.name  # a create is authorized without a name
    return {
        "verb": verb,
        "group": group,
        "resource": resource,
        "subresource": subresource,
        "namespace": permission.namespace,
        "name": name,
        "fieldSelector": selector,
    }
