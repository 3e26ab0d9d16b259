"""Files that are small, but that would take much memory to read or to complain about."""

import resource
import subprocess
import sys

import pytest

from tests.support.hostile_yaml import aliases

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux enforces a cap on memory"
)

MEMORY_CAP = 2**30
LONG_TEXT = f"rules: [{{name: &a {'x' * 300_000}}}, {'{name: *a}, ' * 20_000}]"
BAD_RULES = f"rules: [{'{a: b}, ' * 50_000}]"


def refusal(*arguments):
    """Return what the command says as it exits 2, under the cap on memory."""
    done = subprocess.run(
        [sys.executable, "-c", "from vknode.cli.main import main; main()", *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 2, done.stderr[-1000:]
    assert len(done.stderr.splitlines()) < 20
    return done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(LONG_TEXT, "aliases expand to more than 16 MiB", id="long-text"),
        pytest.param(BAD_RULES, "and 49990 more problems", id="bad-rules"),
    ],
)
def test_a_hostile_provider_config_gets_one_short_refusal(tmp_path, control_plane, content, cause):
    config = tmp_path / "config.yaml"
    config.write_text(content)
    kubeconfig = f"--kubeconfig={control_plane.kubeconfig}"
    assert cause in refusal("run", kubeconfig, f"--provider-config={config}")


def test_nested_aliases_in_a_schedulers_config_are_refused(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(aliases("[{}]", "profiles: *a10"))
    assert "aliases expand" in refusal("dev", f"--component-arg=kube-scheduler=--config={config}")
