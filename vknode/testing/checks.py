"""The checks of a provider's three required methods, and of those that look after its runs."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from vknode.contract.node import NodeDescription
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running
from vknode.kube.objects import Object
from vknode.testing.rig import NODE, OVER, Rig

Manifest: TypeAlias = Callable[[str], Object]

IDLE = "trap exit TERM; echo hello; sleep 600 & wait"
_STUBBORN = "trap '' TERM; sleep 600"


async def unknown_key(rig: Rig, manifest: Manifest) -> None:
    never = rig.subject(manifest(IDLE))
    await rig.expect(never, (Gone,), "A key that was never started must be Gone, or its pod hangs")
    await rig.stop(never, 5)
    await rig.remove(never)


async def exit_code(rig: Rig, manifest: Manifest) -> None:
    await rig.start(subject := rig.subject(manifest("exit 7")))
    code = await rig.exit_code(subject, "A run whose command has exited must be Ended")
    assert code == 7, f"A command that exits with 7 must be reported so, and not with {code}"
    if not isinstance(rig.provider, Provider) or rig.provider.idempotent_start:
        state = await rig.start(subject)
        assert isinstance(state, Ended), f"Starting an ended key again must not run it: {state}"


async def repeated_stop(rig: Rig, manifest: Manifest) -> None:
    subject = await rig.launch(manifest(IDLE))
    for grace in (5, 5, 0):
        await rig.stop(subject, grace)
    await rig.expect(subject, OVER, "A run that was stopped must stay Ended or Gone")
    for _ in range(2):
        await rig.remove(subject)


async def stop_after_start(rig: Rig, manifest: Manifest) -> None:
    await rig.start(subject := rig.subject(manifest(IDLE)))
    await rig.stop(subject, 0)
    await rig.launch(manifest(IDLE))  # which takes as long as the first would have
    state = await rig.observe(subject)
    assert isinstance(state, OVER), f"A run that is stopped as it starts must not come up: {state}"


async def grace(rig: Rig, manifest: Manifest) -> None:
    """The grace period is longer than any wait here, so it cannot be what ends a run."""
    period = math.ceil(10 * rig.timeout)
    pods = manifest(_STUBBORN), manifest(IDLE)
    for pod in pods:
        pod["spec"]["terminationGracePeriodSeconds"] = period
    stubborn, willing = [await rig.launch(pod) for pod in pods]
    await rig.pause()  # for the shells to set their traps
    for subject in (stubborn, willing):
        await rig.call("stop must ask, and return", rig.provider.stop, subject.run, period)
    await rig.expect(willing, OVER, "A stop with a grace period must send SIGTERM at once")
    await rig.pause()
    rule = "A command that ignores SIGTERM must have its grace period"
    await rig.expect(stubborn, (Running,), rule)


async def killed(rig: Rig, manifest: Manifest) -> None:
    subject = await rig.launch(manifest(_STUBBORN))
    await rig.pause()
    await rig.stop(subject, 0)
    if isinstance(ended := await rig.observe(subject), Ended) and not ended.failure:
        code = getattr(ended.containers.get("main", ended), "exit_code", None)
        assert code != 0, "A run that was killed must not have exit code 0, or its pod succeeds"


async def same_name(rig: Rig, manifest: Manifest) -> None:
    old, new = await rig.launch(manifest(IDLE)), await rig.launch(manifest(IDLE))
    await rig.stop(old, 0)
    await rig.remove(old)
    rule = "Ending a pod must not touch another of the same name: name things by run.key"
    await rig.expect(new, (Running,), rule)


async def adoption(rig: Rig, manifest: Manifest) -> None:
    subject = await rig.launch(manifest(IDLE))
    await rig.restart()
    rule = "A run must outlive the lifespan, and a new instance must find it"
    await rig.expect(subject, (Running,), rule)
    await rig.restart()
    subject.run = replace(subject.run, handle="")
    await rig.expect(
        subject, (Running,), f"{rule} by its key alone, as a crash can lose the handle"
    )
    await rig.stop(subject, 0)


async def discover(rig: Rig, manifest: Manifest) -> None:
    subject = await rig.launch(manifest(IDLE))
    await rig.restart()
    found: dict[str, Run] = {}

    async def listed() -> bool:
        runs = await rig.call("discover must return runs", rig.provider.discover)
        found.clear()
        found.update((run.key, run) for run in runs)
        return subject.run.key in found

    async def unlisted() -> bool:
        return not await listed()

    await rig.poll(listed, lambda: "discover must list a run that an earlier instance started")
    subject.run = replace(found[subject.run.key], node=NODE, manifest=None)  # as an orphan has none
    await rig.stop(subject, 0)
    await rig.remove(subject)
    await rig.poll(unlisted, lambda: "discover must not list a run that is stopped and removed")


async def update(rig: Rig, manifest: Manifest) -> None:
    subject = await rig.launch(manifest(IDLE))
    for _ in range(2):
        rule = "update must accept a pod that has not changed"
        await rig.call(rule, rig.provider.update, subject.whole, subject.pod)
    await rig.expect(subject, (Running,), "An update must leave the run running")


async def describe_node(rig: Rig, manifest: Manifest) -> None:
    rule = "describe_node must return a NodeDescription"
    assert isinstance(await rig.call(rule, rig.provider.describe_node, NODE), NodeDescription), rule
