"""The cluster's Services by namespace, from the agent's one watch of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from vknode.concurrency.broadcast import Notifier
from vknode.kube.client import Client
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of


class ServiceIndex:
    """Holds every Service while its `informer` runs."""

    def __init__(
        self, client: Client, on_change: Callable[[str, str, Object | None], None]
    ) -> None:
        """`on_change` gets the namespace and name of each Service that changes, and the Service."""
        self.informer = Informer(client, "/api/v1/services", {}, self._changed, full_name_of)
        self.changes = Notifier()
        self.versions = Counter[str]()
        """A namespace has another number here after each change of one of its Services."""
        self._on_change = on_change
        self._by_namespace: defaultdict[str, dict[str, Object]] = defaultdict(dict)

    def in_namespace(self, namespace: str) -> Mapping[str, Object]:
        """Return the Services of a namespace by name."""
        return self._by_namespace.get(namespace, {})

    def namespaces(self) -> list[str]:
        """Return the namespaces that have any Service."""
        return list(self._by_namespace)

    def _changed(self, key: str, service: Object | None) -> None:
        namespace, name = key.split("/")
        if service:
            self._by_namespace[namespace][name] = service
        else:
            self._by_namespace[namespace].pop(name, None)
        if self._by_namespace[namespace]:
            self.versions[namespace] = self.changes.value + 1
        else:
            del self._by_namespace[namespace]
            del self.versions[namespace]
        self._on_change(namespace, name, service)
        self.changes.notify()
