"""Claims, tmpfs and ownership. What needs root has another outcome without it."""

import time

import pytest

from tests.shared.volumes import *  # noqa: F403
from tests.shared.volumes import BINDING_TIMEOUT, claim, failed_mount, mounting, mounts_in
from tests.support.space import waiting
from tests.support.tools import tool_dir
from tests.support.waiting import until
from vknode.providers.process import ProcessProvider


def test_a_debugger_cannot_bring_in_a_claim_that_the_guards_refuse(process, persistent_volume):
    data, space = process.directory / "data", process.space
    space.create(
        "persistentvolumeclaims", "c", spec=persistent_volume(hostPath={"path": str(data)})
    )
    process.start({"full_resync_period": "300ms"})
    process.run(process.idler(), volumes=[claim()])
    space.wait_ready()
    debugger = {"spec": {"ephemeralContainers": [process.sh("true", "debugger", **mounting("v"))]}}
    space.api.patch(f"{space.path('pods', 'p')}/ephemeralcontainers", debugger)
    until(lambda: space.events("Refused"), "a refusal", timeout=BINDING_TIMEOUT)
    time.sleep(1)  # for some updates of the pod's volumes
    assert not data.exists()


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"nfs": {"server": "example.invalid", "path": "/"}}, "neither hostPath nor local"),
        ({"local": {"path": "/nonexistent"}}, "not of type Directory"),
        ({"local": {"path": "/nonexistent"}, "node": "other"}, "nodeAffinity"),
    ],
)
def test_a_claim_that_cannot_be_mounted_says_why(process, persistent_volume, source, words):
    process.space.create("persistentvolumeclaims", "c", spec=persistent_volume(**source))
    process.start(allowHostPath=True)
    process.run(process.idler(**mounting("v")), volumes=[claim()])
    failed_mount(process, words, BINDING_TIMEOUT)


def test_a_sub_path_expr_waits_for_its_variable(process):
    team = {
        "name": "TEAM",
        "valueFrom": {"fieldRef": {"fieldPath": "metadata.annotations['team']"}},
    }
    main = process.idler(env=[team], **mounting("v", subPathExpr="$(TEAM)"))
    process.run(main, volumes=[{"name": "v"}])
    space = process.space
    assert "TEAM" in waiting(space.wait_reason("CreateContainerConfigError"))["message"]
    space.api.patch(space.path("pods", "p"), {"metadata": {"annotations": {"team": "a"}}})
    space.wait_ready()
    assert list(process.state.glob("pods/*/volumes/v/a"))


def test_volumes_that_are_on_disk_stay_there_under_a_later_agent(process, start_agent, monkeypatch):
    space = process.space
    space.create("secrets", "s", stringData={"key": "old"})
    monkeypatch.setattr(ProcessProvider, "mounter_pid", None)
    config = {"namespaces": "*", "bubblewrap": str(tool_dir("bubblewrap") / "bwrap")}
    config["isolation"] = "none"
    first = start_agent(ProcessProvider, provider_config=config, state_dir=process.state)
    main = process.idler(**mounting("s"))
    space.run(containers=[main], volumes=[{"name": "s", "secret": {"secretName": "s"}}])
    space.wait_ready()
    first.stop()
    space.api.patch(space.path("secrets", "s"), {"stringData": {"key": "new"}})
    process.start()
    until(lambda: process.kubectl("exec", "p", "--", "cat", "/s/key").stdout == b"new", "the edit")
    assert not mounts_in(process.state)
