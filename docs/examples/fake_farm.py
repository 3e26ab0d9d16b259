"""A small stand-in for the service of `farm.py`, whose list lags. Its jobs are local processes."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer


class Job:
    def __init__(self, spec):
        self.spec = spec
        self.created_at = time.monotonic()
        self.process = None
        self.kill_at = None

    def move_on(self, *, may_start):
        if self.kill_at is not None and time.monotonic() >= self.kill_at:
            self.signal(signal.SIGKILL)
        if may_start and not self.process and self.kill_at is None:
            self.process = subprocess.Popen(
                [*self.spec["command"], *self.spec["args"]],
                env={"PATH": os.defpath, **self.spec["env"]},
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def stop(self, grace):
        self.kill_at = time.monotonic() + grace
        self.signal(signal.SIGTERM if grace else signal.SIGKILL)

    def signal(self, number):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def describe(self):
        if not self.process:
            return {"state": "queued" if self.kill_at is None else "ended", "exit_code": None}
        code = self.process.poll()
        if code is None:
            return {"state": "running"}
        return {"state": "ended", "exit_code": code if code >= 0 else 128 - code}


class FakeFarm(HTTPServer):
    """This serves on a free port of the loopback for the length of a `with` block."""

    def __init__(self, token, lag):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.token = token
        self.lag = lag
        self.jobs = {}
        self.is_holding = False
        self.is_down = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for name in list(self.jobs):
            self.forget(name)

    @contextmanager
    def meanwhile(self, switch):
        setattr(self, switch, True)
        try:
            yield
        finally:
            setattr(self, switch, False)

    def service_actions(self):
        for job in self.jobs.values():
            job.move_on(may_start=not self.is_holding)

    def forget(self, name):
        job = self.jobs.pop(name)
        job.stop(0)
        if job.process:
            job.process.wait()

    def answer(self, method, path, body):
        match method, path.strip("/").split("/"):
            case "GET", ["pool"]:
                return HTTPStatus.OK, {"cpus": 96, "gib": 384}
            case "GET", ["jobs"]:
                shown_until = time.monotonic() - self.lag
                shown = [name for name, job in self.jobs.items() if job.created_at <= shown_until]
                return HTTPStatus.OK, {name: self.jobs[name].describe() for name in shown}
            case "PUT", ["jobs", name] if body["command"]:
                return HTTPStatus.OK, self.jobs.setdefault(name, Job(body)).describe()
            case "PUT", _:
                return HTTPStatus.BAD_REQUEST, "a job needs a command"
            case "POST", ["jobs", name, "stop"] if name in self.jobs:
                return HTTPStatus.OK, self.jobs[name].stop(body["grace"])
            case "DELETE", ["jobs", name] if name in self.jobs:
                return HTTPStatus.OK, self.forget(name)
        return HTTPStatus.NOT_FOUND, None


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            status, answer = HTTPStatus.SERVICE_UNAVAILABLE, None
        elif self.headers["Authorization"] != f"Bearer {self.server.token}":
            status, answer = HTTPStatus.UNAUTHORIZED, None
        else:
            status, answer = self.server.answer(self.command, self.path, json.loads(body or "null"))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_PUT = do_POST = do_DELETE = respond  # noqa: N815

    def log_message(self, *_):
        pass
