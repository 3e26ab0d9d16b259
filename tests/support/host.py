"""This drives the providers that really run things. Containers share the host's network."""

import json
import os
import subprocess
import sys

import psutil

from tests.support.space import terminated
from tests.support.tools import tool_dir
from tests.support.waiting import until

_SERVER = """
import http.server, sys
http.server.test(http.server.SimpleHTTPRequestHandler, port=int(sys.argv[1]), bind="127.0.0.1",
    ServerClass=type("Server", (http.server.ThreadingHTTPServer,), {"request_queue_size": 128}))
"""
_FETCH = "import http.client as c, sys; h = c.HTTPConnection('127.0.0.1', sys.argv[1]); h.request('GET', sys.argv[2]); h.getresponse()"  # noqa: E501
_SINCE_THE_SECOND_RELEASE = {"isolation", "visiblePaths"}


class Host:
    """An agent with a real provider, and short ways to write pods for it."""

    def __init__(self, request, provider, config):
        self.provider, self._config = provider, config
        self.space, self.directory, self._plane, self._spawn = map(
            request.getfixturevalue, ("space", "tmp_path", "control_plane", "spawn_agent")
        )
        self.image, self.state = config.get("pauseImage", "ignored"), self.directory / "state"
        self.agent, self._commands = None, []

    def start(self, settings=None, variables=None, **config):
        file = self.directory / "provider.json"
        config = {"namespaces": [self.space.name], **self._config, **config}
        if "/release-" in (variables or {}).get("PYTHONPATH", os.environ.get("PYTHONPATH", "")):
            config = {key: config[key] for key in config.keys() - _SINCE_THE_SECOND_RELEASE}
        file.write_text(json.dumps(config))
        ours = {"provider": self.provider, "provider_config": file, "state_dir": self.state}
        if self.provider == "docker":  # on a busy machine, podman takes long to describe itself
            ours["ping_timeout"] = "30s"
        self.agent = self._spawn(
            {"AGENTS_OWN": "1", **(variables or {})}, **ours | (settings or {})
        )
        port = self.port = self.agent.wait_logged("kubelet_api.listening")["port"]

        def advertised():
            status = (self.space.api.node(self.space.name) or {}).get("status", {})
            return status.get("daemonEndpoints") == {"kubeletEndpoint": {"Port": port}}

        until(advertised, "the node to advertise its port")
        return self.agent

    def sh(self, script, name="main", **fields):
        return {"name": name, "image": self.image, "command": ["sh", "-c", script], **fields}

    def idler(self, before="", name="main", **fields):
        return self.sh(f"trap exit TERM; {before}\nsleep 600 & wait", name, **fields)

    def serve(self, port):
        """A command that serves the working directory, and logs each request."""
        if self.provider != "process":
            return f"httpd -f -vv -p 127.0.0.1:{port}"
        return f"{sys.executable} -c '{_SERVER}' {port}"

    def fetch(self, port, path):
        if self.provider != "process":
            return ["sh", "-c", f"wget -q http://127.0.0.1:{port}{path}; true"]
        return [sys.executable, "-c", _FETCH, str(port), path]

    def run(self, *containers, name="p", **spec):
        self.agent = self.agent or self.start()
        return self.space.run(name, containers=list(containers), **spec)

    def output(self, container, *, timeout=30, **spec):
        """What a container prints, once it has succeeded."""
        self.run(container, restartPolicy="Never", **spec)
        pod = self.space.wait(terminated, "the end", timeout=timeout)
        assert terminated(pod)["exitCode"] == 0, (terminated(pod), self.logs())
        return self.logs()

    def command(self, *arguments):
        plane = self._plane
        where = [f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.kubeconfig.parent}/cache"]
        return [plane.bin_dir / "kubectl", *where, f"--namespace={self.space.name}", *arguments]

    def kubectl(self, *arguments, **options):
        options = {"capture_output": True, "timeout": 120} | options
        return subprocess.run(self.command(*arguments), **options)

    def begin(self, *arguments, **options):
        """A kubectl that runs on, until the test ends at the latest."""
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        self._commands.append(subprocess.Popen(self.command(*arguments), **options))
        return self._commands[-1]

    def logs(self, *arguments, pod="p"):
        done = self.kubectl("logs", pod, *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def processes(self):
        """Those of our pods, which are known by a variable."""
        found = psutil.process_iter(["environ", "cmdline"])
        return [process for process in found if self._marks(process.info["environ"] or {})]

    def _marks(self, variables):
        return f"{self.space.name.upper().replace('-', '_')}_SERVICE_HOST" in variables

    def containers(self):
        return []

    def check_nothing_is_left(self):
        for command in self._commands:
            with command:
                command.kill()
        if self.agent:
            if self.agent.poll() is not None:
                self.start()
            self.space.clear()
            until(lambda: not list(self.state.glob("*/*")), "the pods' files to go")
            until(lambda: not self.processes() + self.containers(), "the workloads to go")
            assert not self.agent.logged("task.crashed")
            assert "Traceback" not in self.agent.output


def checked_host(request, engine=None, **config):
    """Yield a Host of `docker` on the engine, or else of `process`. It must leave nothing."""
    if engine:
        host = Host(request, "docker", engine.config)
        ours = f"--filter=label=vknode/node={host.space.name}"
        host.containers = lambda: engine("ps", "--all", "--quiet", ours).split()
    else:
        config["bubblewrap"] = str(tool_dir("bubblewrap") / "bwrap")
        config["visiblePaths"] = [sys.prefix, sys.base_prefix]
        host = Host(request, "process", config)
    host.space.create("services", host.space.name, spec={"ports": [{"port": 1}]})
    yield host
    host.check_nothing_is_left()
