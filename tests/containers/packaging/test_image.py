"""The Dockerfile, built on a stand-in for its base so that no image registry is needed."""

import re
import subprocess

import pytest

from tests.support.agents import ROOT
from tests.support.base_image import bootstrap_base, online
from tests.support.deploy.cluster import DEPLOY, Cluster, arguments_of, variables_of
from tests.support.tools import cached

ELECTION = "/apis/coordination.k8s.io/v1/namespaces/vknode/leases"
LOCKED_DOWN = ["--read-only", "--read-only-tmpfs=false", "--cap-drop=all"]
_SANDBOX = """
import anyio, pathlib, types
from vknode.providers.process import ProcessProvider

async def main():
    config, state = ProcessProvider.Config(), pathlib.Path("/tmp")
    context = types.SimpleNamespace(config=config, owner="o", state_dir=state, _credentials=tuple)
    async with ProcessProvider(context).lifespan():
        print("sandboxed")

anyio.run(main)
"""


@pytest.fixture(scope="module")
def image(podman):
    base = podman.import_image("localhost/base", cached("bookworm", bootstrap_base) / "root.tar")
    return podman.build("localhost/vknode:dev", ROOT, f"--build-arg=BASE_IMAGE={base}", *online())


def python(podman, image, *arguments):
    return podman("run", "--rm", *LOCKED_DOWN, "--entrypoint=python3", image, *arguments)


def test_the_packages_are_the_pinned_ones(podman, image):
    installed = set(python(podman, image, "-m", "pip", "list", "--format=freeze").split())
    unpinned = installed - set((ROOT / "constraints.txt").read_text().split())
    assert {package.split("==")[0] for package in unpinned} - {"pip", "setuptools"} == {"vknode"}


def test_its_user_can_run_ssh(podman, image):
    settings = podman("run", "--rm", *LOCKED_DOWN, "--entrypoint=ssh", image, "-G", "login")
    assert "user vknode\n" in settings


def test_its_user_can_make_a_sandbox_where_the_runtime_allows_that(podman, image):
    """A privileged container has these two options, among others that the sandbox does not need."""
    allowed = ["--security-opt=seccomp=unconfined", "--security-opt=unmask=ALL"]
    options = ["--rm", *LOCKED_DOWN, *allowed, "--tmpfs=/tmp", "--entrypoint=python3"]
    assert podman("run", *options, image, "-c", _SANDBOX).strip() == "sandboxed"


def test_no_module_is_compiled_at_start(podman, image):
    script = (
        "from importlib.machinery import SourceFileLoader as Loader\n"
        "Loader.source_to_code = lambda _, code, path: print(path) or compile(code, path, 'exec')\n"
        "import vknode.agent, vknode.cli.main"
    )
    assert python(podman, image, "-c", script) == ""


def test_the_documented_extension_adds_a_provider(podman, image, tmp_path):
    docs = (ROOT / "docs/deploying.md").read_text()
    (tmp_path / "Dockerfile").write_text(re.search(r"```dockerfile\n(.*?)```", docs, re.S)[1])
    (tmp_path / "farm.py").write_text(
        "from vknode.providers.mock import MockProvider\nclass Farm(MockProvider): ..."
    )
    (tmp_path / "pyproject.toml").write_text(
        'build-system = {requires = ["hatchling"], build-backend = "hatchling.build"}\n'
        '[project]\nname = "farm"\nversion = "1"\ndependencies = ["vknode"]\n'
        'entry-points."vknode.providers".farm = "farm:Farm"'
    )
    extended = podman.build("localhost/farm", tmp_path, *online())
    script = (
        "import os; from vknode.backend.loading import find_provider\n"
        "print(os.getuid(), find_provider('farm').__name__)"
    )
    assert python(podman, extended, "-c", script) == "65532 Farm\n"


def service_account_volume(cluster, directory):
    """What a kubelet mounts in a pod."""
    directory.mkdir()
    ca = cluster.api.get("/api/v1/namespaces/default/configmaps/kube-root-ca.crt")["data"]
    for name, content in {**ca, "namespace": "vknode", "token": cluster.token()}.items():
        (directory / name).write_text(content)
        (directory / name).chmod(0o644)
    directory.chmod(0o755)
    return f"--volume={directory}:/var/run/secrets/kubernetes.io/serviceaccount:ro"


def test_it_brings_a_node_to_ready_as_a_pod_would(podman, image, pytestconfig, tmp_path):
    with Cluster(pytestconfig) as cluster:
        cluster.apply(DEPLOY / "base")
        container = cluster.container()
        variables = variables_of(container) | {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": cluster.api.port,
        }
        options = [f"--env={name}={value}" for name, value in variables.items()]
        options += [
            *LOCKED_DOWN,
            "--network=host",
            service_account_volume(cluster, tmp_path / "sa"),
        ]
        podman("run", "--detach", "--name=agent", *options, image, *arguments_of(container))
        try:
            cluster.api.wait_ready("vknode")
            assert podman("exec", "agent", "id", "-u") == "65532\n"
            assert cluster.api.get(f"{ELECTION}/vknode-vknode")["spec"]["holderIdentity"]
        finally:
            podman("stop", "agent")
            print(podman("logs", "agent", stderr=subprocess.STDOUT))
    # Process 1 ignores a SIGTERM that it does not handle, and would have been killed.
    assert podman("wait", "agent") == "0\n"
