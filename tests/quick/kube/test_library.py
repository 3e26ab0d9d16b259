import subprocess
import sys

import pytest

USES = [
    "from kubernetes_asyncio.client import V1Pod; V1Pod()",
    "from kubernetes_asyncio import client, config, watch; client.CoreV1Api, config.load_config",
    "import kubernetes_asyncio as k; k.client.V1Pod, k.config.load_config, k.__version__",
    "import kubernetes_asyncio.client.models.v1_pod, kubernetes_asyncio as k; k.client.ApiClient",
    "from kubernetes_asyncio.stream import WsApiClient",
    "from kubernetes_asyncio.client import *; V1Pod",
    "import kubernetes_asyncio.client as c; assert 'V1Pod' in dir(c) and not hasattr(c, 'none')",
]


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_agent_loads_no_models():
    assert "v1_pod" not in python("import sys, vknode.agent; print(*sys.modules)")


@pytest.mark.parametrize("use", USES)
def test_a_provider_can_use_the_library_as_usual(use):
    assert python(f"import vknode.kube.pool\n{use}\nprint('ok')") == "ok\n"


def test_a_provider_may_have_imported_it_first():
    script = "from kubernetes_asyncio.client import rest; from vknode.kube.pool import Pool"
    assert python(f"{script}; print(issubclass(Pool, rest.RESTClientObject))") == "True\n"
