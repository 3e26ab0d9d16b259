"""What a pod of `process` can reach of its host, with a root agent and with an ordinary user's."""

import sys

import pytest

from tests.shared.sandbox import *  # noqa: F403

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has namespaces")


def test_a_pod_of_a_root_agent_reads_only_what_any_user_could(sandboxed):
    (tools := sandboxed.directory / "tools").mkdir()
    for name, mode in (("public", 0o644), ("owner", 0o600), ("group", 0o640)):
        (tools / name).write_text(f"{name}\n")
        (tools / name).chmod(mode)
    sandboxed.start(visiblePaths=[str(tools)])
    script = f"""
        exec 2>/dev/null; id -u; cat {tools}/*
        test -f /proc/slabinfo && echo kernel
        test -w /proc/sys/kernel/core_pattern && echo settings
        unshare --user true && echo namespace; true
    """
    assert sandboxed.output(sandboxed.sh(script)) == "0\npublic\n"
