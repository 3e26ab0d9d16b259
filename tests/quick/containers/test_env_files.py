"""Variables from a file, in the format of Kubernetes 1.35 and later."""

import os

import pytest

from vknode import Container, Mount, RetryLater
from vknode.containers.volumes.env_files import with_file_variables
from vknode.pods.resolve.env import Budget, environment
from vknode.podspec.expansion import file_placeholder


def started(root, *, path="env", optional=False):
    selector = {"volumeName": "v", "path": path, "key": "A", "optional": optional}
    container = Container(
        name="c",
        image="i",
        command=[],
        args=[f"--a={file_placeholder(0)}"],
        env={"A": file_placeholder(0)},
        mounts=(),
        requests={},
        limits={},
        manifest={"env": [{"name": "A", "valueFrom": {"fileKeyRef": selector}}]},
    )
    container = with_file_variables(container, lambda _: root)
    return container.env, container.args


@pytest.mark.parametrize(
    ("content", "value"),
    [
        (b"A='one'", "one"),
        (b"\xef\xbb\xbf# note\r\n\r\n  A='one' # why\r\n", "one"),
        (b"B='x\nA=\n'\nA='$HOME \\n \"'\nA='later'", '$HOME \\n "'),
        (b"A='two\nlines'\n", "two\nlines"),
        (b"A= # nothing", ""),
    ],
)
def test_a_value_is_taken_literally(tmp_path, content, value):
    (tmp_path / "env").write_bytes(content)
    assert started(tmp_path) == ({"A": value}, (f"--a={value}",))


@pytest.mark.parametrize("line", ["A=bare", 'A="x"', "A ='x'", "A= 'x'", "A='x'y", "A='x", "A"])
def test_a_bad_line_is_named_by_its_number_and_never_quoted(tmp_path, line):
    (tmp_path / "env").write_text(f"\n{line}")
    with pytest.raises(RetryLater, match=r"with single quotes, in line 2$"):
        started(tmp_path)


def test_an_optional_variable_that_is_missing_is_unset(tmp_path):
    assert started(tmp_path, optional=True) == ({}, ("--a=$(A)",))


def test_a_pod_cannot_have_the_agent_read_a_file_of_the_host_or_wait_on_a_pipe(tmp_path):
    (tmp_path / "env").write_text("A='secret'")
    volume = tmp_path / "volume"
    volume.mkdir()
    (volume / "link").symlink_to(tmp_path / "env")
    (volume / "up").symlink_to(tmp_path)
    os.mkfifo(volume / "pipe")
    for path in ("link", "up/env", "../env", "pipe"):
        with pytest.raises(RetryLater):
            started(volume, path=path)


@pytest.mark.parametrize(("content", "value"), [("A='new'", "new"), ("", "default")])
def test_a_value_reaches_a_sub_path_and_a_missing_one_leaves_the_earlier(tmp_path, content, value):
    (tmp_path / "env").write_text(content)
    selector = {"volumeName": "v", "path": "env", "key": "A", "optional": True}
    variables = [
        {"name": "A", "value": "default"},
        {"name": "A", "valueFrom": {"fileKeyRef": selector}},
    ]
    spec = {"name": "c", "env": variables}
    resolved = environment(spec, {}, None, None, Budget(), reads_files=True)
    container = Container(
        name="c",
        image="i",
        command=[],
        args=[],
        env=resolved,
        mounts=[Mount(volume="v", path="/v", sub_path=f"shards/{resolved['A']}")],
        requests={},
        limits={},
        manifest=spec,
    )
    container = with_file_variables(container, lambda _: tmp_path)
    assert (container.env, container.mounts[0].sub_path) == ({"A": value}, f"shards/{value}")
