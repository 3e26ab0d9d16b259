"""The conformance suite."""

import copy
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from vknode.contract.provider import BaseProvider
from vknode.contract.run import Run
from vknode.testing import access_checks, checks, fault_checks, pod_checks
from vknode.testing.rig import NotApplicable, Rig

_Check = Callable[[Rig, checks.Manifest], Awaitable[None]]


class Conformance:
    """Subclass it as `TestSomething` and set `provider`: pytest then says what the provider gets
    wrong. It needs no cluster, but really starts runs in the back end, and removes them.

    Every test also fails if the event loop is blocked. A test is skipped, with the reason, if it
    is about something optional that the provider lacks, or needs a hook that the class lacks.
    """

    provider: type[BaseProvider]
    config: dict[str, Any] = {}  # noqa: RUF012 (a fixture may set it on the instance)
    """As in `--provider-config`."""
    image: str = "busybox"
    """It must have `sh`, `cat` and `sleep`."""
    server_command: str = "httpd -f -p {port}"
    """A shell command that serves HTTP, for the test of `port_forward`."""
    runs_commands: bool = True
    """False for a provider that only simulates, whose output and exit codes mean nothing."""
    timeout: float = 60
    """How many seconds any one step may take."""

    def manifest(self, script: str) -> dict[str, Any]:
        """A pod whose one container, `main`, runs a shell script. Add what your provider needs."""
        container = {"name": "main", "image": self.image, "command": ["sh", "-c", script]}
        return {
            "metadata": {"namespace": "default", "name": "conformance"},
            "spec": {
                "containers": [container | {"imagePullPolicy": "IfNotPresent"}],
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 5,
            },
            "status": {"phase": "Pending"},
        }

    def hold_queue(self) -> AbstractContextManager[object]:
        """A hook: inside this `with` block, the back end accepts runs but starts none."""
        raise NotImplementedError

    def cut_off(self) -> AbstractContextManager[object]:
        """A hook: inside this `with` block, the back end cannot be reached, but its runs go on."""
        raise NotImplementedError

    def forget(self, run: Run) -> None:
        """A hook: return once the run has ended by itself, and the back end has dropped it."""
        raise NotImplementedError

    def test_an_unknown_key_is_gone_and_can_be_stopped(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.unknown_key)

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
        self._run_commands(tmp_path, pod_checks.updated_files, "update")

    def test_init_containers_run(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, pod_checks.init_containers)

    def test_a_queued_run_is_cancelled(self, tmp_path: Path) -> None:
        hook = self._hook("hold_queue")
        self._run(tmp_path, partial(fault_checks.stop_while_queued, hold_queue=hook))

    def test_an_outage_ends_no_run(self, tmp_path: Path) -> None:
        self._run(tmp_path, partial(fault_checks.outage, cut_off=self._hook("cut_off")))

    def test_a_forgotten_run_is_not_gone(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, partial(fault_checks.forgotten, forget=self._hook("forget")))

    def test_stop_and_remove_can_be_repeated(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.repeated_stop)

    def test_a_stop_right_after_a_start_holds(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.stop_after_start)

    def test_the_same_name_with_a_new_uid_is_another_pod(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.same_name)

    def test_a_new_instance_adopts_a_run(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.adoption)

    def test_an_orphan_is_discovered_and_can_be_stopped(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.discover, "discover")

    def test_describe_node(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.describe_node, "describe_node")

    def test_update(self, tmp_path: Path) -> None:
        self._run(tmp_path, checks.update, "update")

    def test_logs(self, tmp_path: Path) -> None:
        simulated = partial(access_checks.logs, expected=b"")
        self._run(tmp_path, access_checks.logs if self.runs_commands else simulated, "logs")

    def test_follow(self, tmp_path: Path) -> None:
        self._run_commands(tmp_path, access_checks.follow, "logs")

    def test_exec(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.execute, "exec")

    def test_attach(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.attach, "attach")

    def test_port_forward(self, tmp_path: Path) -> None:
        check = partial(access_checks.port_forward, server=self.server_command)
        self._run(tmp_path, check, "port_forward")

    def test_stats(self, tmp_path: Path) -> None:
        self._run(tmp_path, access_checks.stats, "stats")

    def _run(self, directory: Path, check: _Check, method: str = "start") -> None:
        implemented = getattr(self.provider, method) is not getattr(BaseProvider, method)
        self._need(implemented, f"the provider does not implement {method}")
        rig = Rig(self.provider, copy.deepcopy(self.config), directory, self.timeout)

        async def run() -> None:
            async with rig.running():
                await check(rig, self.manifest)

        try:
            anyio.run(run)
        except NotApplicable as reason:
            self._need(False, str(reason))

    def _run_commands(self, directory: Path, check: _Check, method: str = "start") -> None:
        self._need(self.runs_commands, "the provider runs no commands")
        self._run(directory, check, method)

    def _hook(self, name: str) -> Any:
        defined = getattr(type(self), name) is not getattr(Conformance, name)
        self._need(defined, f"the test class does not define the hook {name}")
        return getattr(self, name)

    def _need(self, condition: bool, otherwise: str) -> None:
        import pytest  # the rest of `vknode.testing` works without it

        if not condition:
            pytest.skip(otherwise)
