"""The logs of the control plane's programs."""

from pathlib import Path

from tests.support.waiting import until
from vknode.dev.control_plane.processes import Processes

MIB = 2**20


def test_the_log_of_a_running_component_stays_within_its_bound(tmp_path):
    log, go = tmp_path / "sh.log", tmp_path / "go"
    script = f"head -c {25 * MIB} /dev/zero; until [ -e {go} ]; do sleep 0.05; done; echo later"
    processes = Processes(tmp_path, tmp_path / "temporary")
    try:
        processes.start(Path("/bin/sh"), ["-c", f"{script}; exec sleep 600"])
        until(lambda: log.stat().st_size == 25 * MIB, "the output")
        processes.check()
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 10 * MIB
        go.touch()
        assert until(log.read_bytes, "more output") == b"later\n"
    finally:
        processes.close()
