"""The checks that need a hook, by which the test class disturbs the back end.

They have the form that `checks.py` describes, with the hook as one more argument. `Conformance`
says what each hook must do.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from typing import TypeAlias

import anyio
from anyio.to_thread import run_sync

from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running, State
from vknode.testing.checks import EXIT, GRACE, IDLE, MakeManifest
from vknode.testing.rig import OVER, Rig, Trial

Hook: TypeAlias = Callable[[], AbstractContextManager[object]]


async def stop_while_queued(rig: Rig, make_manifest: MakeManifest, hold_queue: Hook) -> None:
    """Check that a run that is stopped in the back end's queue never starts."""
    async with _during(hold_queue):
        trial = await rig.submit(make_manifest(IDLE))
        await rig.pause()
        state = await rig.observe(trial)
        assert not isinstance(state, (Running, *OVER)), f"A queued run must be Waiting: {state}"
        await rig.stop(trial, GRACE, "A run that is stopped while it is queued must be cancelled")

    await rig.launch(make_manifest(IDLE))  # which the queue starts no sooner than the first
    await rig.restart()  # so that the answer comes from the back end, and not from memory
    await rig.pause()
    state = await rig.observe(trial)
    assert isinstance(state, OVER), f"A run that was stopped while queued must not start: {state}"


async def outage(rig: Rig, make_manifest: MakeManifest, cut_off: Hook) -> None:
    """Check that a run does not seem to be over while its back end cannot be reached."""
    trial = await rig.launch(make_manifest(IDLE))
    async with _during(cut_off):
        for _ in range(2):
            await rig.pause()
            state = await _observe_during_outage(rig, trial)
            assert not isinstance(state, OVER), (
                f"During an outage, observe must raise or leave the run out, but it gives {state}"
            )

    async def is_back() -> bool:
        with suppress(AssertionError):  # observe may go on failing for a while
            state = await rig.observe(trial)
            return isinstance(state, Running)
        return False

    await rig.poll(is_back, lambda: "After an outage, a run that went on must be Running again")


async def forgotten(rig: Rig, make_manifest: MakeManifest, forget: Callable[[Run], object]) -> None:
    """Check that a run's result outlasts the back end's memory of it, and the provider's."""
    trial = await rig.submit(make_manifest(EXIT))
    await run_sync(forget, trial.run)
    await rig.restart()
    rule = "A run that has ended must be Ended, even once the back end has forgotten it"
    state = await rig.expect(trial, (Ended, Gone), rule)
    assert isinstance(state, Ended), f"{rule}. Gone would lose its result"


async def _observe_during_outage(rig: Rig, trial: Trial) -> State | None:
    """Return a run's state, or None if `observe` raises or hangs, as it may in an outage."""
    with suppress(AssertionError), anyio.move_on_after(rig.timeout / 4):
        return await rig.observe(trial)
    return None


@asynccontextmanager
async def _during(hook: Hook) -> AsyncIterator[None]:
    """Keep a hook entered during a block. It is entered and left in a thread, as it may block."""
    stack = ExitStack()
    await run_sync(lambda: stack.enter_context(hook()))
    try:
        yield
    finally:
        await run_sync(stack.close)
