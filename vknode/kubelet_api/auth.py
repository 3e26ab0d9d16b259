"""Authenticates and authorizes callers through the API server, and caches its answers."""

import hashlib
import json
from collections import OrderedDict
from collections.abc import Sequence

import anyio
from aiohttp import web

from vknode.kube.client import Client
from vknode.kube.errors import ApiError
from vknode.kube.objects import Object

TOKEN_REVIEWS = "/apis/authentication.k8s.io/v1/tokenreviews"
ACCESS_REVIEWS = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
_TOKEN_TTL, _ALLOWED_TTL, _DENIED_TTL = 120, 300, 30
_CACHE_SIZE = 1024
_ENTRIES_PER_NODE = 4
_REVIEWS_AT_ONCE = 4  # so that unknown callers cannot starve the agent's other requests
_WAITING_TOKENS = 64


class _ReviewCache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: OrderedDict[bytes, tuple[float, Object]] = OrderedDict()

    def get(self, key: bytes) -> Object | None:
        expires, status = self._entries.get(key, (0, None))
        return status if anyio.current_time() < expires else None

    def put(self, key: bytes, status: Object, ttl: float) -> None:
        self._entries.pop(key, None)
        self._entries[key] = anyio.current_time() + ttl, status
        if len(self._entries) > self._size:
            self._entries.popitem(last=False)


class Authorizer:
    """Its methods raise aiohttp's HTTP errors."""

    def __init__(self, client: Client, nodes: int) -> None:
        self._client = client
        # Two caches, so that a flood of denied callers cannot evict the allowed ones.
        self._allowed = _ReviewCache(_CACHE_SIZE + _ENTRIES_PER_NODE * nodes)
        self._denied = _ReviewCache(_CACHE_SIZE)
        self._slots = {
            path: anyio.Semaphore(_REVIEWS_AT_ONCE) for path in (TOKEN_REVIEWS, ACCESS_REVIEWS)
        }

    async def authenticate(self, request: web.Request) -> Object:
        """The caller, as a SubjectAccessReview names one."""
        subject = (request.get_extra_info("peercert") or {}).get("subject", ())
        fields = [field for part in subject for field in part]
        if name := dict(fields).get("commonName"):
            groups = [value for key, value in fields if key == "organizationName"]
            return {"user": name, "groups": [*groups, "system:authenticated"]}
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token.strip() and token.isascii():
            status = await self._review(TOKEN_REVIEWS, {"token": token.strip()})
            if status.get("authenticated"):
                user = dict(status["user"])
                return {"user": user.pop("username"), **user}
        raise web.HTTPUnauthorized(text="Unauthorized")

    async def authorize(
        self, caller: Object, verb: str, node: str, subresources: Sequence[str]
    ) -> None:
        """The caller must be allowed `verb` on at least one of the node's `subresources`."""
        for subresource in subresources:
            what = {"verb": verb, "version": "v1", "resource": "nodes", "name": node}
            spec = caller | {"resourceAttributes": what | {"subresource": subresource}}
            if (await self._review(ACCESS_REVIEWS, spec)).get("allowed"):
                return
        raise web.HTTPForbidden(
            text=f"user {caller['user']!r} cannot {verb} nodes/{subresources[0]}"
        )

    async def _review(self, path: str, spec: Object) -> Object:
        key = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).digest()
        if known := self._allowed.get(key) or self._denied.get(key):
            return known
        waiting = self._slots[path].statistics().tasks_waiting
        if path == TOKEN_REVIEWS and waiting >= _WAITING_TOKENS:
            raise web.HTTPTooManyRequests(text="too many tokens wait to be reviewed")
        try:
            async with self._slots[path]:
                if known := self._allowed.get(key):
                    return known
                status = dict((await self._client.create(path, {"spec": spec}))["status"])
        except ApiError as error:
            raise web.HTTPInternalServerError(text=f"cannot check the caller: {error}") from error
        if status.get("allowed") or status.get("authenticated"):
            self._allowed.put(key, status, _TOKEN_TTL if path == TOKEN_REVIEWS else _ALLOWED_TTL)
        else:
            self._denied.put(key, {"allowed": False}, _DENIED_TTL)
        return status
