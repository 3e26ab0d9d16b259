"""What a provider is given."""

from datetime import timedelta

from tests.support.waiting import until
from vknode.system import clock


def test_a_token_that_expires_in_a_suspend_is_renewed(space, start_agent, cloud, monkeypatch):
    start_agent(cloud.provider, full_resync_period="200ms")
    only_a_token = {"name": "v", "projected": {"sources": [{"serviceAccountToken": {"path": "t"}}]}}
    space.run(automountServiceAccountToken=False, volumes=[only_a_token])
    space.wait_ready()

    def token():
        return cloud.only().pod.volumes["v"].files["t"].data

    first = token()
    now = clock.now
    monkeypatch.setattr(clock, "now", lambda: now() + timedelta(hours=2))
    until(lambda: token() != first, "a new token", timeout=20)
