"""Keeping simulated pods from breaking the cluster through their webhooks and aggregated APIs.

A Service is *simulated* if it has a selector, and no real pod stands behind it. That includes one
whose pods are yet to come, since its own webhook may have to admit them. Once it has had a real
pod, it stays real until a simulated one takes that place. So an operator that is scaled to zero
refuses requests, as it would in a cluster. So does a webhook whose Service has never existed.

One task compares all webhooks and APIServices with that whenever anything changes. `webhooks.py`
and `stand_in.py` say what is done to each.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import anyio
import structlog

from vknode.agent import Work
from vknode.concurrency.broadcast import Changes, Notifier
from vknode.concurrency.supervise import supervise
from vknode.dev import webhooks
from vknode.dev.aggregated import API_SERVICES
from vknode.dev.real_pods import MockWithRealPods
from vknode.dev.router import is_behind, live_pods
from vknode.dev.stand_in import Diversions
from vknode.kube.client import Client
from vknode.kube.connection import Connection
from vknode.kube.errors import ApiError, Conflict, NotFound
from vknode.kube.informer import Informer
from vknode.kube.objects import Object, full_name_of, name_of, uid_of
from vknode.services.endpoints import SERVICE_LABEL
from vknode.system.addresses import is_local
from vknode.telemetry.failures import FailureLog

log = structlog.get_logger()

_SLICES = "/apis/discovery.k8s.io/v1/endpointslices"
_PAUSE_AFTER_PASS = 0.02
_PAUSE_AFTER_DIVERSION = 0.2  # a real operator may keep writing its own caBundle back
_RETRY_DELAY = 1
_WAIT_FOR_PODS = 5


async def put_all_back(client: Client, directory: Path) -> None:
    """Undo what an earlier run has done in a kept cluster."""
    await webhooks.SkipPolicy(client).withdraw()
    for collection in webhooks.COLLECTIONS:
        found = await client.get(collection)
        for configuration in found["items"]:
            await _correct_webhooks(client, collection, configuration, simulated=())
    diversions = Diversions(client, directory)
    found = await client.get(API_SERVICES)
    for api_service in found["items"]:
        await diversions.correct(api_service, lambda _: False)


async def skip_all(client: Client) -> set[str]:
    """Skip every webhook that has a Service, since no pod runs before the session has started.

    Return the Services of those that were in force.
    """
    were_in_force = set()
    for collection in webhooks.COLLECTIONS:
        found = await client.get(collection)
        for configuration in found["items"]:
            services = set()
            for webhook in configuration.get("webhooks", ()):
                service = webhooks.service_of(webhook)
                if service:
                    services.add(service)
                    if not webhooks.is_skipped(webhook):
                        were_in_force.add(service)
            await _correct_webhooks(client, collection, configuration, services)
    return were_in_force


class PassingOver:
    """Passes over what is simulated while `run` runs."""

    def __init__(
        self,
        connection: Connection,
        work: Work,
        policy: webhooks.SkipPolicy,
        directory: Path,
        were_real: Collection[str],
    ) -> None:
        """`directory` is the control plane's, and the Services `were_real` in its last run."""
        self._were_real = were_real
        self._client = connection.requests
        self._work = work
        self._policy = policy
        self._diversions = Diversions(self._client, directory)
        self._services = work.pods.service_index
        provider = work.provider.client.provider
        self._with_real_pods = provider if isinstance(provider, MockWithRealPods) else None
        self._changes = Notifier()
        watches = connection.watches
        self._configurations = {
            path: Informer(watches, path, {}, self._changed) for path in webhooks.COLLECTIONS
        }
        self._api_services = Informer(watches, API_SERVICES, {}, self._changed)
        self._slices = Informer(watches, _SLICES, {}, self._changed, full_name_of)
        self._had_real_pods: set[str] = set()  # these are the UIDs of Services
        self._simulated: set[str] = set()
        self._certain: set[str] = set()  # these simulated Services are worth a line in the log
        self._in_doubt: dict[str, float] = {}  # the others are from these times on
        self._announced: dict[tuple[str, str], list[str]] = {}
        self._failures = FailureLog("dev.pass_over")
        self.has_caught_up = anyio.Event()
        """This is set once all that the cluster had at the start has been looked at."""

    async def run(self) -> None:
        informers = [*self._configurations.values(), self._api_services, self._slices]
        async with anyio.create_task_group() as tasks:
            for informer in informers:
                tasks.start_soon(supervise, "watch", informer.run)
            for informer in (*informers, self._services.informer):
                await informer.wait_synced()
            services = self._services.informer.objects
            self._had_real_pods = {
                uid_of(services[name]) for name in services.keys() & self._were_real
            }
            await supervise("passing over", self._follow)

    def _changed(self, key: str, obj: Object | None) -> None:
        self._changes.notify()

    async def _follow(self) -> None:
        notifiers = [self._changes, self._services.changes]
        if self._with_real_pods:
            notifiers.append(self._with_real_pods.real_pod_arrivals)
        changes = Changes(*notifiers)
        while True:
            has_failed = False
            try:
                await self._correct_all()
            except ApiError as error:
                self._failures.failed(str(error))
                has_failed = True
            self.has_caught_up.set()
            await anyio.sleep(_PAUSE_AFTER_PASS)
            await changes.wait(_RETRY_DELAY if has_failed or self._in_doubt else None)

    async def _correct_all(self) -> None:
        real = self._real_services()
        users = dict(self._users_of_services())
        named = {service for services in users.values() for service in services}
        self._simulated = {name for name in named - real if await self._is_or_was_there(name)}
        self._announce(users)

        for collection, informer in self._configurations.items():
            for configuration in list(informer.objects.values()):
                await _correct_webhooks(self._client, collection, configuration, self._simulated)
        await self._policy.spare(real)
        for api_service in list(self._api_services.objects.values()):
            with suppress(Conflict, NotFound):  # the watch brings the news
                if await self._diversions.correct(api_service, self._simulated.__contains__):
                    await anyio.sleep(_PAUSE_AFTER_DIVERSION)

    def _users_of_services(self) -> Iterator[tuple[tuple[str, str], set[str]]]:
        """Yield the resource and the name of each object that may be passed over, with Services."""
        for collection, informer in self._configurations.items():
            _, _, resource = collection.rpartition("/")
            for name, configuration in informer.objects.items():
                services = map(webhooks.service_of, configuration.get("webhooks", ()))
                yield (resource, name), set(filter(None, services))
        for name, api_service in self._api_services.objects.items():
            service = self._diversions.service_of(api_service)
            if service:
                yield ("apiservices", name), {service}

    async def _is_or_was_there(self, name: str) -> bool:
        """Say whether a Service exists, or has been simulated and is now being uninstalled."""
        if name in self._simulated or name in self._services.informer.objects:
            return True
        namespace, _, short_name = name.partition("/")
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/services"
        return bool(await self._client.find_by_name(path, short_name))  # the watch may lag

    def _announce(self, users: dict[tuple[str, str], set[str]]) -> None:
        """Log each change in what is passed over, but not the moment before a real pod comes."""
        time = anyio.current_time()
        self._in_doubt = {
            name: self._in_doubt.get(name, time + _WAIT_FOR_PODS)
            for name in self._simulated - self._certain
        }
        self._certain &= self._simulated
        for name, deadline in self._in_doubt.items():
            service = self._services.informer.objects.get(name)
            if time >= deadline or (service and self._has_simulated_pod(service)):
                self._certain.add(name)

        now = {user: sorted(services & self._certain) for user, services in users.items()}
        for (resource, name), simulated in now.items():
            if simulated == self._announced.get((resource, name), []):
                continue
            if simulated:
                cause = f"no real pod stands behind the Service {', '.join(simulated)}"
                log.warning("simulated.passed_over", object=f"{resource}/{name}", cause=cause)
            else:
                log.info("simulated.put_back", object=f"{resource}/{name}")
        self._announced = now

    # Which Services are real

    def _real_services(self) -> set[str]:
        """Return `NAMESPACE/NAME` of each Service that is not simulated."""
        real_pods = self._real_pods()
        served_by_others = self._served_by_others()
        real = set()
        had_real_pods = set()
        for name, service in self._services.informer.objects.items():
            is_selected = partial(is_behind, service)
            has_real_pod = name in served_by_others or any(map(is_selected, real_pods))
            if has_real_pod or self._stays_real(service):
                had_real_pods.add(uid_of(service))
            spec = service["spec"]
            leads_elsewhere = spec["type"] == "ExternalName" or not spec.get("selector")
            if leads_elsewhere or uid_of(service) in had_real_pods:
                real.add(name)
        self._had_real_pods = had_real_pods
        return real

    def _real_pods(self) -> list[Object]:
        if not self._with_real_pods:
            return []
        manifests = (manifest for _, manifest in live_pods(self._work))
        return list(filter(self._with_real_pods.may_answer, manifests))

    def _stays_real(self, service: Object) -> bool:
        """Say whether a Service has had a real pod, whose place no simulated one has taken."""
        return uid_of(service) in self._had_real_pods and not self._has_simulated_pod(service)

    def _has_simulated_pod(self, service: Object) -> bool:
        for _, manifest in live_pods(self._work):
            is_real = self._with_real_pods and self._with_real_pods.may_answer(manifest)
            if is_behind(service, manifest) and not is_real:
                return True
        return False

    def _served_by_others(self) -> set[str]:
        """Return the Services that have a pod on a node of another agent, at a real address."""
        served = set()
        for endpoint_slice in self._slices.objects.values():
            metadata = endpoint_slice["metadata"]
            if any(map(self._is_real_elsewhere, endpoint_slice.get("endpoints") or ())):
                service = metadata.get("labels", {}).get(SERVICE_LABEL)
                served.add(f"{metadata['namespace']}/{service}")
        return served

    def _is_real_elsewhere(self, endpoint: Object) -> bool:
        if "targetRef" not in endpoint or endpoint.get("nodeName") in self._work.provider.nodes:
            return False
        return is_local(endpoint["addresses"][0])


async def _correct_webhooks(
    client: Client, collection: str, configuration: Object, simulated: Collection[str]
) -> None:
    wanted = webhooks.with_skips(configuration, simulated.__contains__)
    if wanted != configuration:
        path = f"{collection}/{name_of(configuration)}{webhooks.AS_OURSELVES}"
        with suppress(Conflict, NotFound):  # the watch brings the news
            await client.replace(path, wanted)
