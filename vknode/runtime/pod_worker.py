"""What is known about all the containers of one pod."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import anyio

from vknode import clock
from vknode.concurrency.broadcast import Notifier
from vknode.contract.pod import Pod, containers_of
from vknode.contract.restarts import is_sidecar
from vknode.contract.run import Run, container_key, parse_key
from vknode.contract.state import Ended, Present, Running, Waiting
from vknode.kube.objects import container_statuses_of
from vknode.runtime.decide import Decision, Role, decide, needs_start
from vknode.runtime.handlers import handlers_of
from vknode.runtime.state import ContainerState

_UNPROBED: Mapping[str, Any] = {}


class PodWorker:
    __slots__ = ("abrupt", "addresses", "kill_at", "pod", "policy", "progress", "run", "slots")

    def __init__(self, run: Run, found: Iterable[Run], *, probes: bool) -> None:
        """Carry on from the pod's published status, and from the runs that were `found`."""
        manifest = run.manifest or {}
        spec, status = manifest.get("spec", {}), manifest.get("status", {})
        self.run = run
        self.pod: Pod | None = None
        """Needed only to start a container. An adopted pod gets it with the first update."""
        self.policy: str = spec.get("restartPolicy", "Always")
        self.addresses: Sequence[str] = [each["ip"] for each in status.get("podIPs", ())]
        self.kill_at = math.inf
        """When the grace period ends, on the loop's clock. Finite once the pod is stopping."""
        self.abrupt = False
        """Whether it is to be killed with no hook and no warning."""
        self.progress = Notifier()

        inits = spec.get("initContainers", ())
        roles = [
            *((each, Role.SIDECAR if is_sidecar(each) else Role.INIT) for each in inits),
            *((each, Role.MAIN) for each in spec.get("containers", ())),
        ]
        self.slots = [
            ContainerState(
                each["name"], at, role, each if probes and any(handlers_of(each)) else _UNPROBED
            )
            for at, (each, role) in enumerate(roles)
        ]
        for name, published in container_statuses_of(manifest).items():
            self.slot(name).restore(published)
        for each in found:
            self._catch_up(each)

    def _catch_up(self, found: Run) -> None:
        """The published status may lag behind, and an orphan has none."""
        if not (parts := parse_key(found.key)) or not parts.container:
            return
        position, attempt = parts.container
        missing = range(len(self.slots), position + 1)
        self.slots += (ContainerState("", at, Role.MAIN, _UNPROBED) for at in missing)
        slot = self.slots[position]
        if attempt >= slot.next_attempt:
            slot.suspect(attempt, found.handle)

    def slot(self, name: str) -> ContainerState:
        return {slot.name: slot for slot in self.slots}[name]

    def run_of(self, slot: ContainerState, attempt: int | None = None) -> Run:
        attempt = slot.attempt if attempt is None else attempt
        handles = {slot.attempt: slot.handle}
        if slot.previous:
            handles[slot.attempt - 1] = slot.previous.handle
        key = container_key(self.run.key, slot.position, attempt)
        return replace(self.run, key=key, container=slot.name, handle=handles.get(attempt, ""))

    def decide(self) -> Decision:
        observed = [slot.observed for slot in self.slots]
        return decide(observed, self.policy, clock.now().timestamp(), stopping=self.stopping)

    def replace_outdated(self) -> None:
        """A container whose image has been changed is replaced, with no back-off."""
        for slot in self.slots:
            if self.pod and slot.image and slot.image != self.pod.container(slot.name).image:
                if slot.observed.alive:
                    slot.condemn("its image has changed", self.grace, rerun=True)
                slot.streak = slot.failed_pulls = slot.pull_at = slot.not_before = 0

    def spec_of(self, container: str) -> Mapping[str, Any]:
        return next(
            (each for each in containers_of(self.run.manifest) if each["name"] == container), {}
        )

    @property
    def grace(self) -> float:
        spec = (self.run.manifest or {}).get("spec", {})
        return float(spec.get("terminationGracePeriodSeconds", 0))

    @property
    def stopping(self) -> bool:
        return self.kill_at < math.inf or self.preemption is not None

    @property
    def preemption(self) -> Ended | None:
        ended = (slot.state for slot in self.slots if isinstance(slot.state, Ended))
        return next((each for each in ended if each.preempted), None)

    def stop_within(self, grace: float) -> None:
        """The grace period only shrinks. A repeat of the same request leaves it as it is."""
        kill_at = anyio.current_time() + grace
        if kill_at < self.kill_at - 0.5:
            self.kill_at, self.abrupt = kill_at, not grace

    @property
    def busy(self) -> bool:
        return any(slot.busy for slot in self.slots)

    def restarts(self, slot: ContainerState) -> bool:
        return not self.decide().over and needs_start(slot.observed, self.policy)

    def report(self) -> Present:
        decision = self.decide()
        containers = {
            slot.name: slot.report(
                restarting=not decision.over and needs_start(slot.observed, self.policy)
            )
            for slot in self.slots
        }
        ended = decision.over and not (decision.stop or self.busy)
        if ended and (taken := self.preemption):
            return Ended(containers=containers, preempted=True, message=taken.message)
        kind = Ended if ended else Running if any(slot.state for slot in self.slots) else Waiting
        return kind(containers=containers, addresses=self.addresses)
