"""From nothing to a cluster with a Ready node, with all programs and images at hand.

Each contestant then runs the same script, which waits for the node and for a first pod, and prints
the time after each. kwokctl gets the programs of `dev`.
"""

import asyncio
import json
import os
import shlex
import subprocess
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.kind.lab.machine import new_machine
from tests.support.agents import VKNODE
from vknode.testing import ControlPlane

KIND = "kind"
_SCRIPT = """
kubectl wait nodes --all --for=condition=Ready --timeout=5m >&2
date +%s.%N
for attempt in $(seq 300); do  # the API server refuses pods until they have a ServiceAccount
  kubectl run first --image=localhost/pause:1 >&2 && break
done
kubectl wait pod first --for=condition=Ready --timeout=5m >&2
date +%s.%N
"""
_KIND_WITH_ONE_NODE = """
grep -v "role: worker" "$KIND_CONFIG" | kind create cluster --image="$KIND_IMAGE" --config=- >&2
"""
_COMPONENTS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")


def kwokctls(peers):
    """Returns the kwokctl beside each peer that has one."""
    beside = [Path(shlex.split(peer)[0]).with_name("kwokctl") for peer in peers]
    return [str(path) for path in beside if path.exists()]


async def start(contestant):
    measure = {"vknode": _dev, KIND: _kind}.get(contestant, _kwokctl)
    with TemporaryDirectory() as directory:
        began, output = await asyncio.to_thread(measure, contestant, Path(directory))
    node_ready, pod_ready = map(float, output.split())
    return {"until a node is Ready, s": node_ready - began, "and a pod, s": pod_ready - began}


def _output_of(*command, variables=None):
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def _dev(contestant, directory):
    began = time.time()
    return began, _output_of(VKNODE, "dev", "--", "sh", "-ec", _SCRIPT)


def _kwokctl(program, directory):
    programs = ControlPlane().bin_dir
    options = {"bindAddress": "127.0.0.1", "kubectlBinary": str(programs / "kubectl")}
    config = {"apiVersion": "config.kwok.x-k8s.io/v1alpha1", "kind": "KwokctlConfiguration"}
    (directory / "config.json").write_text(json.dumps(config | {"options": options}))
    variables = os.environ | {
        "KUBECONFIG": str(directory / "kubeconfig"),
        "KWOK_WORKDIR": str(directory),
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }
    flags = [
        "--runtime=binary",
        f"--config={directory / 'config.json'}",
        f"--kwok-controller-binary={Path(program).with_name('kwok')}",
        "--extra-args=kube-apiserver=feature-gates=WatchList=false",
        *(f"--{name}-binary={programs / name}" for name in _COMPONENTS),
    ]
    run = partial(_output_of, variables=variables)
    began = time.time()
    try:
        run(program, "create", "cluster", *flags)
        run(program, "scale", "node", "--replicas=1")
        return began, run("sh", "-ec", _SCRIPT)
    finally:
        run(program, "delete", "cluster")


def _kind(contestant, directory):
    with new_machine(directory, []) as machine:
        began = time.time()
        output = machine.sh(f"{_KIND_WITH_ONE_NODE}\n{_SCRIPT}")
        machine.sh("kind delete cluster")
        return began, output
