"""The guards protect every provider whose `Config` is based on them, with no call of its own."""

import pytest

from tests.support.space import container, waiting
from vknode import Guards


def _refuses_nothing(self, manifest):
    return None


@pytest.mark.parametrize("methods", [{}, {"refusal": _refuses_nothing}], ids=["no", "own"])
def test_the_guards_hold_whether_or_not_the_provider_has_a_refusal(
    space, start_agent, cloud, methods
):
    provider = type("Guarded", (cloud.provider,), {"Config": Guards, **methods})
    start_agent(provider, provider_config={"namespaces": space.name})
    space.run("root", containers=[container(securityContext={"privileged": True})])
    space.run("plain")
    assert "allowPrivileged" in waiting(space.wait_reason("Refused", "root"))["message"]
    space.wait_ready("plain")
    assert len(cloud.instances) == 1


def test_a_config_may_change_a_guard(space, start_agent, cloud):
    class ByName(Guards):
        def refusal(self, manifest):
            return "its name is taken" if manifest["metadata"]["name"] == "taken" else None

    start_agent(type("Guarded", (cloud.provider,), {"Config": ByName}))
    space.run("taken")
    space.run("free")
    assert "its name is taken" in waiting(space.wait_reason("Refused", "taken"))["message"]
    space.wait_ready("free")
