"""The conformance suite, as the class that a provider's author subclasses.

Each test here only names a check, and says when it applies. The checks are in `checks.py`,
`pod_checks.py`, `fault_checks.py` and `access_checks.py`. Each runs on an event loop of its own,
and reaches the provider through a new `Rig` from `rig.py`.
"""

import copy
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import anyio

from vknode.backend.capabilities import overrides
from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.testing import access_checks, checks, fault_checks, pod_checks
from vknode.testing.rig import MAIN, NotApplicable, Rig

_Check = Callable[[Rig, checks.MakeManifest], Awaitable[None]]


class Conformance:
    """This is a suite of tests that say what a provider gets wrong.

    Subclass it as `TestSomething`, set `provider`, and run pytest. The suite needs no cluster, but
    it really starts runs in the back end, and removes them.

    Every test also fails if the event loop is blocked. A test is skipped, with the reason, if it
    is about something optional that the provider lacks, or needs a hook that the class lacks.
    """

    provider: type[BaseProvider]
    """This is the class to test."""
    config: dict[str, Any] = {}  # noqa: RUF012 (a fixture may set it on the instance)
    """These are the provider's own settings, as in `--provider-config`."""
    image: str = "busybox"
    """The suite's pods use this image, which must have `sh`, `cat` and `sleep`."""
    server_command: str = "httpd -f -p {port}"
    """This shell command serves HTTP in the pod, for the test of `port_forward`."""
    runs_commands: bool = True
    """Set this to False if the provider only simulates, so that exit codes mean nothing."""
    timeout: float = 60
    """Any one step may take this many seconds."""

    def manifest(self, script: str) -> dict[str, Any]:
        """Return a pod whose one container, `main`, runs a shell script.

        Override this to add what your provider needs.
        """
        container = {
            "name": MAIN,
            "image": self.image,
            "command": ["sh", "-c", script],
            "imagePullPolicy": "IfNotPresent",
        }
        return {
            "metadata": {"namespace": "default", "name": "conformance"},
            "spec": {
                "containers": [container],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 5,
            },
            "status": {"phase": "Pending"},
        }

    def hold_queue(self) -> AbstractContextManager[object]:
        """Override this hook with a `with` block in which the back end queues all new runs."""
        raise NotImplementedError

    def cut_off(self) -> AbstractContextManager[object]:
        """Override this hook with a `with` block in which the back end cannot be reached.

        Its runs must go on meanwhile.
        """
        raise NotImplementedError

    def forget(self, run: Run) -> None:
        """Override this hook to wait until a run has ended by itself, and the back end drops it."""
        raise NotImplementedError

    def test_an_unknown_key_is_gone_and_can_be_stopped(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.unknown_key)

    def test_a_new_run_shows_within_the_settling_time(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.lag)

    def test_an_exit_code_is_reported_and_final(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, checks.exit_code)

    def test_the_grace_period_is_kept(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, checks.grace)

    def test_a_killed_run_has_not_succeeded(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, checks.killed)

    def test_variables_reach_the_container(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, pod_checks.variables)

    def test_mounts_reach_the_container(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, pod_checks.mounts)

    def test_changed_files_reach_the_container(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, pod_checks.updated_files, method="update")

    def test_init_containers_run(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, pod_checks.init_containers)

    def test_a_queued_run_is_cancelled(self, tmp_path: Path) -> None:
        check = partial(fault_checks.stop_while_queued, hold_queue=self._hook("hold_queue"))
        self._run(tmp_path, check)

    def test_an_outage_ends_no_run(self, tmp_path: Path) -> None:
        check = partial(fault_checks.outage, cut_off=self._hook("cut_off"))
        self._run(tmp_path, check)

    def test_a_forgotten_run_is_not_gone(self, tmp_path: Path) -> None:
        check = partial(fault_checks.forgotten, forget=self._hook("forget"))
        self._run_commands(tmp_path, check)

    def test_stop_and_remove_can_be_repeated(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.repeated_stop)

    def test_a_stop_right_after_a_start_holds(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.stop_after_start)

    def test_the_same_name_with_a_new_uid_is_another_pod(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.same_name)

    def test_a_new_instance_adopts_a_run(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.adoption)

    def test_an_orphan_is_discovered_and_can_be_stopped(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.discover, method="discover")

    def test_describe_node(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.describe_node, method="describe_node")

    def test_update(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.update, method="update")

    def test_logs(self, tmp_path: Path) -> None:
        check: _Check = access_checks.logs
        if not self.runs_commands:
            check = partial(access_checks.logs, expected=b"")  # so any output will do
        self._run(tmp_path, check, method="logs")

    def test_follow(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, access_checks.follow, method="logs")

    def test_exec(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.execute, method="exec")

    def test_attach(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.attach, method="attach")

    def test_port_forward(self, tmp_path: Path) -> None:
        check = partial(access_checks.port_forward, server=self.server_command)
        self._run(tmp_path, check, method="port_forward")

    def test_stats(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.stats, method="stats")

    def _run(self, directory: Path, check: _Check, method: str = "start") -> None:
        """Run a check, or skip the test if the provider lacks the method that it is about."""
        if not overrides(self.provider, BaseProvider, method):
            _skip(f"the provider does not implement {method}")
        rig = Rig(self.provider, copy.deepcopy(self.config), directory, self.timeout)

        async def run() -> None:
            async with rig.running():
                await check(rig, self.manifest)

        try:
            anyio.run(run)
        except NotApplicable as reason:
            _skip(str(reason))

    def _run_commands(self, directory: Path, check: _Check, method: str = "start") -> None:
        """Run a check that depends on what its scripts do, unless the provider only simulates."""
        if not self.runs_commands:
            _skip("the provider runs no commands")
        self._run(directory, check, method)

    def _hook(self, name: str) -> Any:
        """Return one of the hooks, or skip the test if the test class has not overridden it."""
        if not overrides(type(self), Conformance, name):
            _skip(f"the test class does not define the hook {name}")
        return getattr(self, name)


def _skip(reason: str) -> NoReturn:
    import pytest  # the rest of `vknode.testing` works without it

    pytest.skip(reason)
