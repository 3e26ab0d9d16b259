"""Having the API server skip the admission webhooks that only simulated pods stand behind.

Such a webhook gets a match condition that is never true. The list of conditions is merged by name,
so that one survives every kind of apply, and conflicts with none.

A chart creates its own objects moments after its webhooks, which is sooner than a watch can react.
So a MutatingAdmissionPolicy adds the condition in the very request that creates the webhook.
Kubernetes has those from 1.32. `passing_over.py` says which Services are real, and has `with_skips`
correct whatever the policy has got wrong or left undone.
"""

import json
from collections.abc import Callable, Collection

import anyio

from vknode.dev.objects import apply, remove
from vknode.kube.client import Client
from vknode.kube.objects import Object

_GROUP = "admissionregistration.k8s.io"
_RESOURCES = ("validatingwebhookconfigurations", "mutatingwebhookconfigurations")
COLLECTIONS = tuple(f"/apis/{_GROUP}/v1/{resource}" for resource in _RESOURCES)
AS_OURSELVES = "?fieldManager=vknode-dev"
"""The policy leaves a write alone if its path ends with this."""

_SKIP = {"name": "vknode/simulated", "expression": "false"}
_POLICY_NAME = "vknode-simulated-webhooks"
_POLICY_VERSIONS = ("v1", "v1beta1", "v1alpha1")
_POLICY_WAIT = 10
_POLICY_POLL_INTERVAL = 0.05

# These two are CEL. `namespace` is a reserved word there, so it is written as a key.
_IS_ANOTHER_WRITER = (
    "!has(request.options.fieldManager) || request.options.fieldManager != 'vknode-dev'"
)
_ADD_SKIPS = """Object{webhooks: object.webhooks
  .filter(w, has(w.clientConfig.service))
  .filter(w, !(w.clientConfig.service['namespace'] + '/' + w.clientConfig.service.name in %s))
  .map(w, Object.webhooks{
    name: w.name,
    matchConditions: [Object.webhooks.matchConditions{name: '%s', expression: 'false'}]
  })
}"""


def service_of(webhook: Object) -> str | None:
    """Return `NAMESPACE/NAME` of a webhook's Service, or None for a webhook with a URL."""
    service = webhook["clientConfig"].get("service")
    return f"{service['namespace']}/{service['name']}" if service else None


def is_skipped(webhook: Object) -> bool:
    return _SKIP in webhook.get("matchConditions", ())


def with_skips(configuration: Object, is_simulated: Callable[[str], bool]) -> Object:
    """Return a configuration in which just the webhooks of simulated Services are skipped."""
    webhooks = []
    for webhook in configuration.get("webhooks", ()):
        service = service_of(webhook)
        conditions = webhook.get("matchConditions", [])
        if service and is_simulated(service):
            if not is_skipped(webhook):
                webhook = webhook | {"matchConditions": [*conditions, _SKIP]}
        elif is_skipped(webhook):
            others = [condition for condition in conditions if condition != _SKIP]
            webhook = webhook | {"matchConditions": others}
        webhooks.append(webhook)
    return configuration | {"webhooks": webhooks} if webhooks else configuration


class SkipPolicy:
    """This is the policy that skips new webhooks. Where the API lacks such, it does nothing."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._api: str | None = None
        self._spared: list[str] | None = None

    async def install(self) -> None:
        """Create the policy, which spares no Service yet. It takes effect within a second."""
        self._api = await self._find_api()
        if self._api:
            await self.spare(())
            binding = {"metadata": {"name": _POLICY_NAME}, "spec": {"policyName": _POLICY_NAME}}
            await apply(self._client, f"{self._api}/mutatingadmissionpolicybindings", binding)

    async def withdraw(self) -> None:
        """Delete the policy, if an earlier run has left it."""
        api = await self._find_api()
        if api:
            for resource in ("mutatingadmissionpolicybindings", "mutatingadmissionpolicies"):
                await remove(self._client, f"{api}/{resource}/{_POLICY_NAME}", lambda _: True)

    async def spare(self, services: Collection[str]) -> None:
        """Have the policy leave the webhooks of these Services alone."""
        spared = sorted(services)
        if self._api and spared != self._spared:
            await apply(self._client, f"{self._api}/mutatingadmissionpolicies", _policy(spared))
            self._spared = spared

    async def wait_until_in_force(self) -> None:
        """Wait for the API server to have taken the policy in. If that takes long, go on."""
        if not self._api:
            return
        webhook = {
            "name": "trial.vknode.invalid",
            "clientConfig": {"service": {"namespace": "vknode-trial", "name": "none"}},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        trial = {"metadata": {"generateName": "vknode-trial-"}, "webhooks": [webhook]}
        with anyio.move_on_after(_POLICY_WAIT):
            while True:
                admitted = await self._client.create(f"{COLLECTIONS[0]}?dryRun=All", trial)
                if "matchConditions" in admitted["webhooks"][0]:
                    return
                await anyio.sleep(_POLICY_POLL_INTERVAL)

    async def _find_api(self) -> str | None:
        for version in _POLICY_VERSIONS:
            api = f"/apis/{_GROUP}/{version}"
            if await self._client.find(f"{api}/mutatingadmissionpolicies"):
                return api
        return None


def _policy(spared: list[str]) -> Object:
    rule = {
        "apiGroups": [_GROUP],
        "apiVersions": ["v1"],
        "operations": ["CREATE", "UPDATE"],
        "resources": list(_RESOURCES),
    }
    expression = _ADD_SKIPS % (json.dumps(spared), _SKIP["name"])
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "matchConditions": [
            {"name": "by-others", "expression": _IS_ANOTHER_WRITER},
            {"name": "has-webhooks", "expression": "has(object.webhooks)"},
        ],
        "mutations": [
            {"patchType": "ApplyConfiguration", "applyConfiguration": {"expression": expression}}
        ],
        "failurePolicy": "Ignore",
        "reinvocationPolicy": "Never",
    }
    return {"metadata": {"name": _POLICY_NAME}, "spec": spec}
