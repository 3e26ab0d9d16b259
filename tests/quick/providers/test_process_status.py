"""A damaged `status.json` in the process provider's state directory."""

import json

import pytest

from vknode import Ended
from vknode.host.container import HostContainer

ENDED = {
    "version": 1,
    "shim": 10,
    "started_at": 1.0,
    "pid": 11,
    "spawned_at": 1.5,
    "exit_code": 7,
    "finished_at": 3.0,
}


@pytest.mark.parametrize("value", ["x", -1, 1e300, float("nan"), True, []], ids=repr)
@pytest.mark.parametrize("field", sorted(ENDED.keys() - {"version"}))
def test_a_bad_field_is_named_and_the_others_are_used(tmp_path, field, value):
    (tmp_path / "status.json").write_text(json.dumps(ENDED | {"pid": None, field: value}))
    problems = []
    state = HostContainer(tmp_path, problems.append).state()
    assert (type(state), state.exit_code) == (Ended, None if field == "exit_code" else 7)
    assert problems == [f"{tmp_path}/status.json has an invalid {field}"]


@pytest.mark.parametrize("content", [b"", b"{}", b"[]", b"null", b"\xff", b"[" * 10_000], ids=len)
def test_a_container_with_an_unreadable_file_is_not_gone_and_so_never_runs_again(tmp_path, content):
    (tmp_path / "status.json").write_bytes(content)
    state = HostContainer(tmp_path).state()
    assert (type(state), state.exit_code) == (Ended, None)
