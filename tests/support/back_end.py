"""This is the fake back end that lives in memory, and the provider methods that call it.

A `BackEnd` holds runs, and outlives the agents that use it. A test steers it through its attributes
and its `Faults`, and reads afterwards what was asked of it. `Calls` makes a `Provider` or a
`ContainerRuntime` of it. It works in real and in virtual time, and is set up in three ways:

- `tests.support.cloud` runs whole pods under a real agent;
- `tests.support.model.world` adds the records that the state machine's invariants need;
- tests/quick/containers/conftest.py gives each container a script.

A back end that must outlive an agent's process is in `tests.support.batch`.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from types import MappingProxyType

import anyio

from vknode import ContainerRuntime, Ended, Gone, Pod, Run, Running, State

TERMINATED = 143
KILLED = 137


class Faults(defaultdict):
    """This lists, by step, what happens at the step's next uses.

    A step has a method's name, or is `after NAME` once that method has taken effect. A fault is an
    error to raise, a number of seconds to take, the word `crash`, or else a bad answer to give.
    """

    def __init__(self, crash=None, *, uninterruptible_below=0):
        super().__init__(list)
        self._crash = crash
        self._uninterruptible_below = uninterruptible_below
        self.delays = 0
        """This many steps are being held up right now."""

    async def at(self, step):
        """Carry out the step's next fault. Return the bad answer to give, if it is one."""
        fault = self[step].pop(0) if self[step] else 0
        if isinstance(fault, BaseException):
            raise fault.with_traceback(None)
        if fault == "crash":
            self._crash()
            await anyio.sleep_forever()
        if not isinstance(fault, int | float):
            return fault
        self.delays += 1
        try:
            with anyio.CancelScope(shield=fault < self._uninterruptible_below):
                await anyio.sleep(fault)
        finally:
            self.delays -= 1
        return None


@dataclass
class Instance:
    """This is one run, as the back end holds it."""

    pod: Pod | None
    state: State
    listed_at: float = 0
    ends_at: float = math.inf
    end: Ended | None = None

    def end_by(self, time, end):
        """Make the run end at that time, unless it is due to end sooner."""
        if time < self.ends_at:
            self.ends_at = time
            self.end = end

    def catch_up(self):
        """End the run if its time has come."""
        if self.ends_at <= anyio.current_time() and not isinstance(self.state, Ended):
            self.state = self.end


class BackEnd:
    """This holds runs by key. A subclass may change `create`, `state_of` and `end_after_stop`."""

    def __init__(self, faults=None):
        self.instances = {}

        # A test steers these.
        self.faults = Faults() if faults is None else faults
        self.first_state = Running()
        """A new run has this state."""
        self.lag = 0
        """For this many seconds, no call but `start` knows of a new run."""
        self.stop_takes = 0
        """A run ends this many seconds after a graceful stop."""

        # These record what has happened.
        self.calls = Counter()
        """This counts the uses of each step, whether they failed or not."""
        self.created = []
        """This has the pod's UID for each run that was created."""
        self.observed_at = []
        self.stopped_at = []
        self.graces = []
        self.overlaps = []
        """This has the keys for which one provider made a call while another was under way."""

    @property
    def runs(self):
        """This shows the state of each run by key. To change one, use `instances`."""
        return MappingProxyType({key: held.state for key, held in self.instances.items()})

    @property
    def stops(self):
        """This shows the time and the grace of each stop, in whole seconds."""
        stops = zip(self.stopped_at, self.graces, strict=True)
        return [(round(time), round(grace)) for time, grace in stops]

    def only(self):
        (instance,) = self.instances.values()
        return instance

    def lists(self, key):
        """Say whether calls other than `start` know of the run."""
        instance = self.instances.get(key)
        return instance is not None and anyio.current_time() >= instance.listed_at

    def create(self, run, pod):
        self.created.append(pod.uid)
        listed_at = anyio.current_time() + self.lag
        self.instances[run.key] = Instance(pod, self.first_state, listed_at)

    def state_of(self, key):
        instance = self.instances.get(key)
        if instance is None:
            return Gone()
        instance.catch_up()
        return instance.state

    def end_after_stop(self, run, grace):
        """Return when a run that is stopped now will end, and how."""
        now = anyio.current_time()
        if grace:
            return now + self.stop_takes, Ended(exit_code=TERMINATED)
        return now, Ended(exit_code=KILLED)


class Calls:
    """Mix this into a `Provider` or a `ContainerRuntime` whose class has a `back_end`."""

    back_end: BackEnd

    def __init__(self, context):
        super().__init__(context)
        self._keys_in_call = set()

    async def start(self, run, pod):
        if not self._has(run):
            await self._step("start", run)
        if not self._has(run):  # another agent may have created it meanwhile
            self.back_end.create(run, pod)
        bad_answer = await self._step("after start", run)
        return bad_answer or self._state(run)

    async def observe(self, runs):
        self.back_end.observed_at.append(anyio.current_time())
        bad_answer = await self._step("observe", *runs)
        states = {run.key: self._state(run) for run in runs if self.back_end.lists(run.key)}
        if bad_answer and states:
            first_key = next(iter(states))
            states[first_key] = bad_answer
        return {run.key: states.get(run.key, Gone()) for run in runs}

    async def stop(self, run, grace):
        await self._step("stop", run)
        self._stop_now(run, grace)
        await self._step("after stop", run)
        return self._answer_to_stop(run)

    async def remove(self, run):
        await self._step("remove", run)
        instance = self.back_end.instances.get(run.key)
        if instance is None:
            return
        instance.catch_up()
        if isinstance(instance.state, Ended):  # a live run has to be stopped first
            del self.back_end.instances[run.key]

    async def discover(self):
        await self._step("discover")
        keys = list(self.back_end.instances)  # a test may add one from its own thread
        return [Run(key=key) for key in keys if self.back_end.lists(key)]

    async def _step(self, name, *runs):
        """Count the step, note an overlap, and carry out its next fault."""
        keys = {run.key for run in runs}
        self.back_end.calls[name] += 1
        self.back_end.overlaps += keys & self._keys_in_call
        self._keys_in_call |= keys
        try:
            return await self.back_end.faults.at(name)
        finally:
            self._keys_in_call -= keys

    def _has(self, run):
        """Say whether this is a second `start` of a key, which must only answer with its state."""
        is_idempotent = self.idempotent_start or isinstance(self, ContainerRuntime)
        return is_idempotent and run.key in self.back_end.instances

    def _stop_now(self, run, grace):
        back_end = self.back_end
        back_end.stopped_at.append(anyio.current_time())
        back_end.graces.append(grace)
        if back_end.lists(run.key):
            instance = back_end.instances[run.key]
            instance.end_by(*back_end.end_after_stop(run, grace))
            instance.catch_up()

    def _answer_to_stop(self, run):
        return self._state(run)

    def _state(self, run):
        return self.back_end.state_of(run.key)
