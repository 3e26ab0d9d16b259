"""The agent under test, in a thread or as a process."""

import asyncio
import http.client
import json
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import vknode
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
VKNODE = str(Path(sys.executable).with_name("vknode"))


def run_vknode(*arguments, **options):
    options = {"cwd": ROOT, "timeout": 120, "capture_output": True, "text": True} | options
    return subprocess.run([VKNODE, *map(str, arguments)], **options)


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def http_get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as server:
        server.request("GET", path)
        response = server.getresponse()
        return response.status, response.read().decode()


def metric(port, name, **labels):
    families = text_string_to_metric_families(http_get(port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    found = (sample.value for sample in samples if (sample.name, sample.labels) == (name, labels))
    return next(found, None)


class AgentThread:
    def __init__(self, provider, settings):
        self.error = None
        self._stopping = threading.Event()
        serving = self._serve(provider, vknode.Settings(**settings))
        self._thread = threading.Thread(target=asyncio.run, args=[serving], daemon=True)
        self._thread.start()

    async def _serve(self, provider, settings):
        task = asyncio.create_task(vknode.serve(provider, settings))
        while not (task.done() or self._stopping.is_set()):
            await asyncio.wait([task], timeout=0.05)
        task.cancel()
        await asyncio.wait([task])
        self.error = None if task.cancelled() else task.exception()

    @property
    def running(self):
        return self._thread.is_alive()

    def failure(self):
        """Wait for the agent to end by itself, and return why."""
        until(lambda: not self.running, "the agent to end")
        error, self.error = self.error, None
        return error

    def stop(self):
        self._stopping.set()
        self._thread.join(20)
        assert not self.running, "the agent did not stop"
        if self.error:
            raise self.error


class AgentProcess(subprocess.Popen):
    def __init__(self, settings, log, command="run", arguments=(), **options):
        self._log = log
        with log.open("w") as file:
            words = [VKNODE, command, *arguments, *flags(settings)]
            super().__init__(words, stdout=file, stderr=file, cwd=ROOT, **options)

    @property
    def output(self):
        return self._log.read_text()

    def logged(self, event):
        lines = [json.loads(line) for line in self.output.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] == event]

    def wait_logged(self, event, timeout=30):
        return until(lambda: self.logged(event), f"the log line {event}", timeout)[0]

    def kill(self):
        super().kill()
        self.wait()


def processes_using(directory):
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "args"], text=True)
    return [line for line in listing.splitlines() if str(directory) in line]
