"""What a provider declares and implements, read once into one frozen record.

Nothing else reads a provider's declarations, or asks whether it is a `Provider` or a
`ContainerRuntime`, except to choose its runner. Code that must treat the two differently looks at
the field that names the difference.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from vknode.contract.provider import BaseProvider, Provider
from vknode.contract.runtime import ContainerRuntime

LEAST_CONTAINER_GRACE = 1
"""A kubelet gives a container this many seconds even when its pod is deleted by force."""
_USUAL_MIN_POLL_INTERVAL = 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """This says what a back end can do, together with its runner.

    The fields with no docstring are documented in `contract/`, under the same name.
    """

    volume_kinds: Collection[str]
    needs_files: bool
    enforces_capacity: bool
    simulates: bool
    poll_interval: float
    min_poll_interval: float
    max_concurrent_starts: int | None
    idempotent_start: bool
    settling_time: float
    call_timeout: float
    survives_outage: bool
    mounts_claims: bool
    """If True, a claim is given to the back end as the host's volume that it is bound to."""
    takes_updates: bool
    """If True, a live pod is resolved again when it or its sources change, and sent to `update`."""
    discovers: bool
    """If True, `discover` can find runs."""
    has_logs: bool
    names_peers: bool
    """If True, pods get the names of their peers in their hosts file."""
    has_pod_network: bool
    """If True, a pod may have a network of its own, whose connections the agent relays."""
    service_namespaces: Collection[str]
    """Such a pod may also call the Services of these namespaces. `*` stands for all."""

    runs_init_containers: bool = False
    runs_probes: bool = False
    runs_ephemeral_containers: bool = False
    refuses_exec_handlers: bool = False
    """If True, vknode would have to run exec probes and hooks, and has no `exec` to do it with."""
    has_own_perform: bool = False
    resizes: bool = False
    reads_env_files: bool = False
    """If True, a `fileKeyRef` is carried out, or is simulated, when its container starts."""
    restarts_all_containers: bool = False
    """If True, the restart action `RestartAllContainers` is carried out in place."""
    pulls_images: bool = False
    local_volumes: bool = False
    waits_for_claims: bool = False
    records_container_events: bool = False
    """If True, the runner records Started and Killing for each container, so `pods/` does not."""
    resolves_each_container: bool = False
    """If True, missing variables hold only the container that needs them, and not the whole pod."""
    doubts_each_container: bool = False
    """If True, the runner itself doubts a `Gone` soon after a start, so `pods/` need not."""
    may_wait_in_stop: bool = True
    """If True, a call of `stop` may last for the whole grace period."""
    least_grace: float = 0
    """This is the shortest grace period that a deleted pod gets, in seconds."""


def capabilities_of(provider: BaseProvider) -> Capabilities:
    """Read the declarations of a provider that has just been constructed."""
    min_poll_interval = provider.min_poll_interval
    if min_poll_interval is None:
        min_poll_interval = min(_USUAL_MIN_POLL_INTERVAL, provider.poll_interval)
    common = Capabilities(
        volume_kinds=provider.volume_kinds,
        needs_files=provider.needs_files,
        enforces_capacity=provider.enforces_capacity,
        simulates=provider.simulates,
        poll_interval=max(provider.poll_interval, min_poll_interval),
        min_poll_interval=min_poll_interval,
        max_concurrent_starts=provider.max_concurrent_starts,
        idempotent_start=provider.idempotent_start,
        settling_time=provider.settling_time,
        call_timeout=provider.call_timeout,
        survives_outage=provider.survives_outage,
        mounts_claims=provider._mounts_claims,
        takes_updates=overrides(type(provider), BaseProvider, "update"),
        discovers=overrides(type(provider), BaseProvider, "discover"),
        has_logs=overrides(type(provider), BaseProvider, "logs"),
        names_peers=provider._names_peers,
        has_pod_network=overrides(type(provider), BaseProvider, "_open_gateway"),
        service_namespaces=provider._service_namespaces,
    )
    if isinstance(provider, ContainerRuntime):
        return _with_containers(common, provider)
    assert isinstance(provider, Provider)
    return replace(
        common,
        runs_init_containers=provider.runs_init_containers,
        runs_probes=provider.runs_probes,
        reads_env_files=provider._runs_as_kubelet,
        restarts_all_containers=provider._runs_as_kubelet,
    )


def overrides(subclass: type, base: type, method: str) -> bool:
    """Say whether a subclass has its own version of a method of `base`."""
    return getattr(subclass, method) is not getattr(base, method)


def _with_containers(common: Capabilities, runtime: ContainerRuntime) -> Capabilities:
    """Add what a runtime declares, and what the runner of containers does for it."""
    has_own_perform = overrides(type(runtime), ContainerRuntime, "perform")
    has_exec = overrides(type(runtime), ContainerRuntime, "exec")
    return replace(
        common,
        takes_updates=common.takes_updates or runtime.local_volumes,
        discovers=common.discovers or runtime.local_volumes,
        runs_init_containers=True,
        runs_probes=True,
        runs_ephemeral_containers=True,
        refuses_exec_handlers=not (runtime.skips_probes or has_own_perform or has_exec),
        has_own_perform=has_own_perform,
        resizes=runtime._may_resize and overrides(type(runtime), ContainerRuntime, "resize"),
        reads_env_files=runtime.local_volumes or runtime.simulates,
        restarts_all_containers=True,
        pulls_images=overrides(type(runtime), ContainerRuntime, "pull"),
        local_volumes=runtime.local_volumes,
        waits_for_claims=runtime.waits_for_claims,
        records_container_events=runtime.records_events,
        resolves_each_container=True,
        doubts_each_container=True,
        may_wait_in_stop=False,
        least_grace=LEAST_CONTAINER_GRACE,
    )
