"""Service-account tokens that are bound to a pod."""

from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

import anyio
import structlog

from vknode import clock
from vknode.kube.client import Client
from vknode.kube.errors import ApiError, NotFound
from vknode.kube.objects import Object, name_of, uid_of

log = structlog.get_logger()

_DAY = 24 * 3600
_RETRY = 10


class TokenSpec(NamedTuple):
    audience: str
    seconds: int

    @classmethod
    def of(cls, projection: Object) -> "TokenSpec":
        return cls(projection.get("audience", ""), projection.get("expirationSeconds", 3600))


@dataclass(frozen=True, slots=True)
class Token:
    text: str = field(repr=False)
    refresh_at: float


async def fresh_token(client: Client, pod: Object, spec: TokenSpec, old: Token | None) -> Token:
    """`old`, until 80% of its life or a day has passed. A failed refresh keeps it a little more."""
    now = anyio.current_time()
    if old and now < old.refresh_at:
        return old
    account = pod["spec"].get("serviceAccountName", "default")
    path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/serviceaccounts/{account}/token"
    request = {
        "audiences": [spec.audience] if spec.audience else [],
        "expirationSeconds": spec.seconds,
        "boundObjectRef": {
            "apiVersion": "v1",
            "kind": "Pod",
            "name": name_of(pod),
            "uid": uid_of(pod),
        },
    }
    try:
        status = (await client.create(path, {"spec": request}))["status"]
    except ApiError as error:
        if not old and isinstance(error, NotFound):
            raise NotFound(404, f'no token for serviceAccount "{account}": {error}') from error
        if not old:
            raise
        log.warning("token.refresh_failed", pod=name_of(pod), error=str(error))
        return replace(old, refresh_at=now + _RETRY)
    # The server may shorten the life that we asked for, and its clock may differ from ours.
    life = (datetime.fromisoformat(status["expirationTimestamp"]) - clock.now()).total_seconds()
    return Token(status["token"], now + max(_RETRY, min(0.8 * min(life, spec.seconds), _DAY)))
