"""The user and groups that a container asks for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Identity:
    uid: int
    gid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, pod: Mapping[str, Any], container: Mapping[str, Any]) -> "Identity | None":
        """The identity that a container asks for, or None if it is the agent's own."""
        security = security_context(pod, container)
        uid = security.get("runAsUser", os.geteuid())
        gid = security.get("runAsGroup", os.getegid() if uid == os.geteuid() else uid)
        groups = {*security.get("supplementalGroups", ()), gid}
        own = {*os.getgroups(), os.getegid()}
        strict = security.get("supplementalGroupsPolicy") == "Strict"
        if "fsGroup" in security:
            groups.add(security["fsGroup"])
            if os.geteuid():  # without root, volumes are readable whatever the fsGroup
                own.add(security["fsGroup"])
        has_groups = groups == own if strict else groups <= own
        same = has_groups and (uid, gid) == (os.geteuid(), os.getegid())
        return None if same else cls(uid, gid, frozenset(groups))


def security_context(pod: Mapping[str, Any], container: Mapping[str, Any]) -> dict[str, Any]:
    return {**pod["spec"].get("securityContext", {}), **container.get("securityContext", {})}
