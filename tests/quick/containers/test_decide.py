"""Properties of the next action, over every kind of pod and any history."""

from hypothesis import given, settings
from hypothesis import strategies as st

from vknode import Ended, Running, Waiting
from vknode.containers.decide import Observed, Role, decide

ROLES = st.builds(
    list.__add__,
    st.lists(st.sampled_from([Role.INIT, Role.SIDECAR]), max_size=3),
    st.lists(st.just(Role.MAIN), min_size=1, max_size=2),
)
POLICIES = st.sampled_from(["Always", "OnFailure", "Never"])
NEWS = [Running(started=False), Running(), *(Ended(exit_code=code) for code in (0, 0, 1, None))]


@settings(max_examples=300)
@given(ROLES, POLICIES, st.integers(0, 60), st.randoms(use_true_random=True))
def test_any_history_keeps_the_rules_of_order_and_restart(roles, policy, deleted_at, random):
    pod = [Observed(role=role) for role in roles]
    has_started, over = set(), False
    for now in range(deleted_at + len(pod) + 1):
        decision = decide(pod, policy, now, stopping=now >= deleted_at)
        assert decision.over or not over, "a pod that was over came back"
        over = decision.over
        assert not (decision.start if over else decision.stop)
        assert decision.wake_at is None or decision.wake_at > now
        assert (
            over or decision.start or decision.wake_at or any(container.alive for container in pod)
        ), "stuck"

        for at in decision.start:
            container = pod[at]
            assert not container.alive
            assert container.not_before <= now
            assert all(b.succeeded for b in pod[:at] if b.role is Role.INIT)
            assert all(b in has_started for b in range(at) if pod[b].role is Role.SIDECAR)
            if container.state and container.role is not Role.SIDECAR:
                assert policy != "Never"
                assert not container.succeeded or (policy, container.role) == ("Always", Role.MAIN)
        for at in decision.stop:
            if pod[at].role is Role.SIDECAR:
                assert not any(later.alive for later in pod[at + 1 :])

        for at in decision.start:
            pod[at] = pod[at]._replace(state=Waiting())
        for at in decision.stop:
            pod[at] = pod[at]._replace(state=Ended(exit_code=143))
        if alive := [at for at, container in enumerate(pod) if container.alive]:
            at, state = random.choice(alive), random.choice(NEWS)
            pod[at] = pod[at]._replace(state=state, not_before=now + random.randint(0, 3))
            has_started |= {at} if state == Running() else set()
    assert not any(container.alive for container in pod)
