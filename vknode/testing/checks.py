"""The checks of a provider's three required methods, and of those that look after its runs.

A check takes a `Rig`, and a function that makes the manifest of a pod from a shell script. It fails
with a sentence that says what the provider must do. `conformance.py` makes a test of each.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import anyio

from vknode.contract.node import NodeDescription
from vknode.contract.provider import Provider
from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running
from vknode.kube.objects import Object
from vknode.testing.rig import NODE, OVER, Rig, exit_code_in

MakeManifest: TypeAlias = Callable[[str], Object]

IDLE = "trap exit TERM; echo hello; sleep 600 & wait"
"""This script prints one line, and then runs until it gets SIGTERM."""
EXIT_CODE = 7
"""The suite's scripts exit with this code, which a back end is unlikely to give by accident."""
EXIT = f"exit {EXIT_CODE}"
GRACE = 5
"""This is the grace period of a stop, in a check that does not depend on its length."""

_IGNORES_SIGTERM = "trap '' TERM; sleep 600"


async def unknown_key(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a run that was never started is Gone, and can be stopped and removed."""
    trial = rig.new_trial(make_manifest(IDLE))
    await rig.expect(trial, (Gone,), "A key that was never started must be Gone, or its pod hangs")
    await rig.stop(trial, GRACE)
    await rig.remove(trial)


async def lag(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that the back end is no slower to list a new run than the provider declares."""
    trial = await rig.submit(make_manifest(IDLE))
    began = anyio.current_time()
    gone_for = None

    async def shown() -> bool:
        nonlocal gone_for
        asked_after = anyio.current_time() - began
        state = await rig.observe(trial)
        if isinstance(state, Gone):
            gone_for = asked_after
        return not isinstance(state, Gone | None)

    await rig.poll(shown, lambda: "A run that was started must come to show in observe")
    if gone_for is None:
        return
    found = f"observe says Gone for {gone_for:.1f}s after start has returned"
    declared = rig.provider.settling_time
    assert gone_for < declared, (
        f"{found}, and vknode believes that after {declared:g}s, so a pod would run twice."
        " Raise settling_time well above the longest lag of the back end"
    )
    warnings.warn(f"{found}. vknode allows for settling_time, {declared:g}s", stacklevel=1)


async def exit_code(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a command's exit code is reported, and that a repeated start does not undo it."""
    trial = await rig.submit(make_manifest(EXIT))
    code = await rig.exit_code(trial, "A run whose command has exited must be Ended")
    assert code == EXIT_CODE, (
        f"A command that exits with {EXIT_CODE} must be reported so, and not with {code}"
    )
    if isinstance(rig.provider, Provider) and not rig.provider.idempotent_start:
        return  # such a provider never gets the same key twice
    state = await rig.start(trial)
    assert isinstance(state, Ended), f"Starting an ended key again must not run it: {state}"


async def repeated_stop(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `stop` and `remove` accept a run that they have already dealt with."""
    trial = await rig.launch(make_manifest(IDLE))
    for period in (GRACE, GRACE, 0):
        await rig.stop(trial, period)
    await rig.expect(trial, OVER, "A run that was stopped must stay Ended or Gone")
    await rig.remove(trial)
    await rig.remove(trial)


async def stop_after_start(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a run that is stopped before it is up does not come up afterwards."""
    trial = await rig.submit(make_manifest(IDLE))
    await rig.stop(trial, 0)
    await rig.launch(make_manifest(IDLE))  # which takes as long as the first would have
    state = await rig.observe(trial)
    assert isinstance(state, OVER), f"A run that is stopped as it starts must not come up: {state}"


async def grace(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a stop sends SIGTERM at once, and kills nothing within the grace period."""
    # The period is longer than any wait here, so it cannot be what ends a run.
    period = math.ceil(10 * rig.timeout)

    def with_period(script: str) -> Object:
        manifest = make_manifest(script)
        manifest["spec"]["terminationGracePeriodSeconds"] = period
        return manifest

    stubborn = await rig.launch(with_period(_IGNORES_SIGTERM))
    willing = await rig.launch(with_period(IDLE))
    await rig.pause()  # for the shells to set their traps
    for trial in (stubborn, willing):
        await rig.call("stop must ask, and return", rig.provider.stop, trial.run, period)
    await rig.expect(willing, OVER, "A stop with a grace period must send SIGTERM at once")
    await rig.pause()
    rule = "A command that ignores SIGTERM must have its grace period"
    await rig.expect(stubborn, (Running,), rule)


async def killed(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a run that was killed does not look as if it had succeeded."""
    trial = await rig.launch(make_manifest(_IGNORES_SIGTERM))
    await rig.pause()  # for the shell to set its trap
    await rig.stop(trial, 0)
    state = await rig.observe(trial)
    if isinstance(state, Ended) and not state.failure:
        code = exit_code_in(state)
        assert code != 0, "A run that was killed must not have exit code 0, or its pod succeeds"


async def same_name(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that two pods with the same name and different UIDs are kept apart."""
    old = await rig.launch(make_manifest(IDLE))
    new = await rig.launch(make_manifest(IDLE))
    await rig.stop(old, 0)
    await rig.remove(old)
    rule = "Ending a pod must not touch another of the same name: name things by run.key"
    await rig.expect(new, (Running,), rule)


async def adoption(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a new instance of the provider finds a run, with its handle and without."""
    trial = await rig.launch(make_manifest(IDLE))
    await rig.restart()
    rule = "A run must outlive the lifespan, and a new instance must find it"
    await rig.expect(trial, (Running,), rule)

    await rig.restart()
    trial.run = replace(trial.run, handle="")
    await rig.expect(trial, (Running,), f"{rule} by its key alone, as a crash can lose the handle")
    await rig.stop(trial, 0)


async def discover(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `discover` lists a run until it is removed, and gives enough to remove it."""
    trial = await rig.launch(make_manifest(IDLE))
    await rig.restart()
    last_listed: dict[str, Run] = {}

    async def listed() -> bool:
        nonlocal last_listed
        runs = await rig.call("discover must return runs", rig.provider.discover)
        last_listed = {run.key: run for run in runs}
        return trial.run.key in last_listed

    async def unlisted() -> bool:
        return not await listed()

    await rig.poll(listed, lambda: "discover must list a run that an earlier instance started")
    # From here on the run is an orphan, which has no manifest.
    trial.run = replace(last_listed[trial.run.key], node=NODE, manifest=None)
    await rig.stop(trial, 0)
    await rig.remove(trial)
    await rig.poll(unlisted, lambda: "discover must not list a run that is stopped and removed")


async def update(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that an update that changes nothing does no harm, even if it is repeated."""
    trial = await rig.launch(make_manifest(IDLE))
    rule = "update must accept a pod that has not changed"
    for _ in range(2):
        await rig.call(rule, rig.provider.update, trial.pod_run, trial.pod)
    await rig.expect(trial, (Running,), "An update must leave the run running")


async def describe_node(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check the type of what `describe_node` returns."""
    rule = "describe_node must return a NodeDescription"
    description = await rig.call(rule, rig.provider.describe_node, NODE)
    assert isinstance(description, NodeDescription), rule
