"""Short ways to write a scenario's objects.

In any of them `NAMESPACE` stands for the scenario's namespace. Every container has the directory
`/shared`, which the scenario can read and write too, and which outlives the pod.
"""

import base64

from tests.kubelet.lab import images, layout

HOST_SHARED = f"{layout.HOST_PATHS}/NAMESPACE"
"""Where `/shared` is on the node."""
IDLE = "trap 'exit 0' TERM; echo idle; sleep 3600 & wait"
"""The end of a script that runs until it is told to stop. It prints `idle` once it would obey."""


def shell(script):
    """A command that runs the same programs in an image and on the host, and stops at an error."""
    return ["busybox", "sh", "-ec", script]


def sh(script, name="main", **fields):
    return {"name": name, "image": images.BUSYBOX, "command": shell(script), **fields}


def idle(name="main", **fields):
    return sh(IDLE, name, **fields)


def sidecar(script=IDLE, name="side", **fields):
    return sh(script, name, restartPolicy="Always", **fields)


def await_file(name):
    """A script that waits for a file in `/shared`."""
    return f"until [ -e /shared/{name} ]; do sleep 0.3; done"


def record(text):
    """A script that adds a line to the journal, which is part of every observation."""
    return f"echo {text} >> /shared/journal"


def count_runs(name="runs"):
    """A script that sets `$run` to 1 the first time, 2 the second, and so on."""
    return f"echo >> /shared/{name}; run=`wc -l < /shared/{name}`"


def serve(port):
    """A script that serves `/shared` by HTTP in the background."""
    return f"httpd -p {port} -h /shared"


def exec_action(script):
    return {"exec": {"command": shell(script)}}


def probe(action, **fields):
    """One that is quick to notice, and patient enough for a busy machine."""
    return {**action, "periodSeconds": 1, "timeoutSeconds": 20, **fields}


def env(**variables):
    """Each value is a literal, or a `valueFrom`."""
    return [
        {"name": name, "value" if isinstance(value, str) else "valueFrom": value}
        for name, value in variables.items()
    ]


def field(path):
    return {"fieldRef": {"fieldPath": path}}


def mount(name="v", path=None, **fields):
    return {"name": name, "mountPath": path or f"/{name}", **fields}


def volume(name="v", **source):
    return {"name": name, **source}


def resource(kind, name, **body):
    return {"kind": kind, "metadata": {"name": name}, **body}


def config_map(name="config", **data):
    return resource("ConfigMap", name, data=data)


def secret(name="secret", **data):
    return resource("Secret", name, stringData=data)


def encoded(text):
    return base64.b64encode(text.encode()).decode()
