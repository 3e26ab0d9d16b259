"""The checks that need a hook, by which the test class disturbs the back end."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, suppress
from typing import TypeAlias

import anyio
from anyio.to_thread import run_sync

from vknode.contract.run import Run
from vknode.contract.state import Ended, Gone, Running
from vknode.testing.checks import IDLE, Manifest
from vknode.testing.rig import OVER, Rig, Subject

Hook: TypeAlias = Callable[[], AbstractContextManager[object]]


async def stop_while_queued(rig: Rig, manifest: Manifest, hold_queue: Hook) -> None:
    async with _during(hold_queue):
        await rig.start(subject := rig.subject(manifest(IDLE)))
        await rig.pause()
        state = await rig.observe(subject)
        assert not isinstance(state, (Running, *OVER)), f"A queued run must be Waiting: {state}"
        await rig.stop(subject, 5, "A run that is stopped while it is queued must be cancelled")
    await rig.launch(manifest(IDLE))  # which the queue starts no sooner than the first
    await rig.restart()
    await rig.pause()
    state = await rig.observe(subject)
    assert isinstance(state, OVER), f"A run that was stopped while queued must not start: {state}"


async def outage(rig: Rig, manifest: Manifest, cut_off: Hook) -> None:
    async def check(subject: Subject) -> None:
        state = None
        await rig.pause()
        with suppress(AssertionError), anyio.move_on_after(rig.timeout / 4):
            state = await rig.observe(subject)
        assert not isinstance(state, OVER), (
            f"During an outage, observe must raise or leave the run out, but it gives {state}"
        )

    subject = await rig.launch(manifest(IDLE))
    async with _during(cut_off):
        for _ in range(2):
            await check(subject)

    async def is_back() -> bool:
        with suppress(AssertionError):
            return isinstance(await rig.observe(subject), Running)
        return False

    await rig.poll(is_back, lambda: "After an outage, a run that went on must be Running again")


async def forgotten(rig: Rig, manifest: Manifest, forget: Callable[[Run], object]) -> None:
    await rig.start(subject := rig.subject(manifest("exit 7")))
    await run_sync(forget, subject.run)
    await rig.restart()
    rule = "A run that has ended must be Ended, even once the back end has forgotten it"
    state = await rig.expect(subject, (Ended, Gone), rule)
    assert isinstance(state, Ended), f"{rule}. Gone would lose its result"


@asynccontextmanager
async def _during(hook: Hook) -> AsyncIterator[None]:
    """Hooks may block."""
    stack = ExitStack()
    await run_sync(lambda: stack.enter_context(hook()))
    try:
        yield
    finally:
        await run_sync(stack.close)
