"""The oldest libraries and the newest Python that pyproject.toml allows."""

import shutil
import sys

import pytest

from tests.support.agents import ROOT
from tests.support.engines import run
from tests.support.tools import tool_dir
from vknode.dev.control_plane.binaries import find_binaries

NEWEST_PYTHON = "3.15"
SESSION = """
set -e
kubectl run p --image=none --command -- sleep 600
kubectl wait pod/p --for=condition=Ready --timeout=60s
echo through the pod | kubectl exec -i p -- cat
"""


@pytest.mark.parametrize("resolution", ["lowest-direct", "highest"])
def test_a_node_runs_a_pod_and_an_exec(tmp_path, monkeypatch, resolution):
    newest = resolution == "highest"
    python = tool_dir(f"python={NEWEST_PYTHON}") / "python" if newest else sys.executable
    monkeypatch.chdir(tmp_path)
    uv, programs = [sys.executable, "-m", "uv"], tmp_path / "venv/bin"
    run(*uv, "venv", f"--python={python}", programs.parent)
    install = [*uv, "pip", "install", f"--python={programs / 'python'}"]
    run(*install, f"--resolution={resolution}", "--requirements", ROOT / "pyproject.toml")
    run(*install, "--no-deps", ROOT)
    # These are imported only when a pod or a kubeconfig needs them.
    run(programs / "python", "-c", "import grpclib.health.v1.health_grpc, vknode.kube.socks")
    dev = [programs / "vknode", "dev", f"--bin-dir={find_binaries()}", "--provider=process"]
    assert run(*dev, "--", "sh", "-c", SESSION).endswith("through the pod\n")
    shutil.rmtree(programs.parent)  # pytest keeps its directories, and this one is large
