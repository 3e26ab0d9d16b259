import subprocess
import sys

from tests.support.agents import ROOT

PROGRAM = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "aiohttp", "kubernetes_asyncio"]))
import vknode.containers.runner, vknode.containers.pod_worker
from vknode import ContainerRuntime, Running

class Runtime(ContainerRuntime):
    start = observe = stop = None
print(Runtime(None).poll_interval)
"""


def test_the_pod_worker_needs_no_compiled_dependency():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("5\n", "")
