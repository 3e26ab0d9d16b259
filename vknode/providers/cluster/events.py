"""Passing on the Events of remote pods to their local pods. Reading them is optional.

An Event can arrive before the agent has taken up its pod, as after a restart. So it is held
until the pod's run is first observed, at which `provider.py` calls `follow`.
"""

import re
from collections import defaultdict
from datetime import datetime, timedelta

import anyio

from vknode import Context
from vknode.backend.published import time_from
from vknode.concurrency.supervise import supervise
from vknode.kube.connection import Connection
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, name_of, phase_of, uid_of
from vknode.providers.cluster.namespaces import RemoteNamespaces

_ROUTINE = ("Scheduled", "Created", "Started")
"""Normal Events with these reasons are not passed on, since the local pod shows the same."""
_CONTAINER = re.compile(r"\{(.+)\}")
"""This finds a container's name in a `fieldPath` such as `spec.containers{main}`."""
_LONG_WAIT = timedelta(seconds=30)
_GRANT = "grant list and watch on events there"


class Events:
    """This watches the Events of remote pods, and records each again on the local pod."""

    def __init__(
        self, connection: Connection, context: Context, namespaces: RemoteNamespaces
    ) -> None:
        self._context = context
        self._informer = Informer(
            connection.watches,
            "/api/v1/events",
            {"fieldSelector": "involvedObject.kind=Pod"},
            self._event_changed,
            full_name_of,
            lambda event: namespaces.could_be_ours(event["metadata"]["namespace"]),
        )
        self._followed: dict[str, str] = {}  # the UID of each run's remote pod, by key
        # Held Events are by key and then by their full name. The second dict leads back to the key.
        self._held: defaultdict[str, dict[str, Object]] = defaultdict(dict)
        self._held_for: dict[str, str] = {}

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "remote watch", self._informer.run)
            await self._informer.denial.wait(0)
            self._context.log.warning("remote.events_ignored", hint=f"to pass them on, {_GRANT}")

    def follow(self, manifest: Object, now: datetime) -> None:
        """Pass on the Events that this remote pod has, and from now on each new one."""
        key = name_of(manifest)
        self._followed[key] = uid_of(manifest)
        held = self._held.pop(key, {})
        for full_name, event in held.items():
            del self._held_for[full_name]
            self._pass_on(key, event)
        if self._is_denied() and _has_waited_long(manifest, now):
            message = f"the pod waits in the remote cluster; to see its Events, {_GRANT}"
            self._context.event(key, "RemoteEventsHidden", message, warning=True)

    def forget(self, key: str) -> None:
        self._followed.pop(key, None)

    def _is_denied(self) -> bool:
        """Say whether the remote has refused the watch, and has not allowed it since."""
        return bool(self._informer.denial.value) and not self._informer.synced.value

    def _event_changed(self, full_name: str, event: Object | None) -> None:
        self._release(full_name)
        if not event:
            return
        key = event["involvedObject"].get("name", "")
        if key in self._followed:
            self._pass_on(key, event)
        else:
            self._held[key][full_name] = event
            self._held_for[full_name] = key

    def _release(self, full_name: str) -> None:
        """Stop holding an Event, if it is held."""
        key = self._held_for.pop(full_name, None)
        if key is None:
            return
        del self._held[key][full_name]
        if not self._held[key]:
            del self._held[key]

    def _pass_on(self, key: str, event: Object) -> None:
        subject = event["involvedObject"]
        reason = event.get("reason") or "Remote"
        is_warning = event.get("type") == "Warning"
        if subject.get("uid") not in (None, self._followed[key]):
            return  # it is about an earlier pod of this name
        if reason in _ROUTINE and not is_warning:
            return
        container = _CONTAINER.search(subject.get("fieldPath", ""))
        where = f", container {container[1]}" if container else ""
        message = f"in the remote cluster{where}: {event.get('message', '')}"
        self._context.event(key, reason, message, warning=is_warning)


def _has_waited_long(manifest: Object, now: datetime) -> bool:
    created = time_from(manifest["metadata"].get("creationTimestamp")) or now
    return phase_of(manifest) == "Pending" and now - created > _LONG_WAIT
