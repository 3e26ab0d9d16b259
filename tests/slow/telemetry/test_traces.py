"""The agent's traces, as an OTLP receiver on loopback gets them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.support.space import container
from tests.support.waiting import until

SECRET = "hunter2-hunter2"


class Receiver(list):
    """The export requests."""

    def Export(self, request, _):  # noqa: N802
        self.append(request)
        return otlp.ExportTraceServiceResponse()

    def spans(self):
        scopes = (s for request in self for r in request.resource_spans for s in r.scope_spans)
        return [span for scope in scopes for span in scope.spans]

    def wait_for_start(self):
        def roots():
            return [span for span in self.spans() if span.name == "start pod"]

        return until(roots, "the trace of a pod's start")[0]

    def paths(self):
        """Each span's name, after those of its ancestors."""
        by_id = {span.span_id: span for span in self.spans()}

        def path(span):
            parent = by_id.get(span.parent_span_id)
            return f"{path(parent)} > {span.name}" if parent else span.name

        return set(map(path, by_id.values()))


def attributes(item):
    return {pair.key: pair.value.string_value for pair in item.attributes}


@pytest.fixture
def receiver():
    received = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        received.variables = exporting_to(server.server_port)
        yield received
        server.shutdown()


def exporting_to(port):
    endpoint = f"http://127.0.0.1:{port}"
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "50"}


def test_one_trace_shows_a_pods_start_and_holds_no_secret(space, spawn_agent, receiver):
    variables = receiver.variables | {"OTEL_SERVICE_NAME": "farm"}
    agent = spawn_agent(variables, provider="tests.support.traced:Traced")
    space.create("secrets", "s", stringData={"PASSWORD": SECRET})
    pod = space.run(containers=[container(envFrom=[{"secretRef": {"name": "s"}}])])
    root = receiver.wait_for_start()

    assert attributes(root) == {
        "k8s.pod.uid": pod["metadata"]["uid"],
        "k8s.pod.name": "p",
        "k8s.pod.status.phase": "Running",
        "k8s.namespace.name": space.name,
        "k8s.node.name": space.name,
    }
    assert attributes(receiver[0].resource_spans[0].resource)["service.name"] == "farm"
    assert receiver.paths() >= {
        "start pod > admit",
        "start pod > resolve > GET",
        "start pod > provider.start",
        "start pod > Traced.start > create instance",
        "start pod > PATCH",
    }
    assert agent.wait_logged("instance.created")["trace_id"] == root.trace_id.hex()
    failed = [attributes(span).get("error.type") for span in receiver.spans()]
    assert "RetryLater" in failed

    space.delete()
    space.wait_gone()
    agent.terminate()
    assert agent.wait(10) == 0
    assert {span.trace_id for span in receiver.spans()} == {root.trace_id}
    assert max(span.start_time_unix_nano for span in receiver.spans()) < root.end_time_unix_nano
    assert not any(SECRET.encode() in request.SerializeToString() for request in receiver)


def test_grpc_works_and_a_pod_that_never_starts_ends_its_trace(space, spawn_agent):
    server, receiver = grpc.server(ThreadPoolExecutor(1)), Receiver()
    otlp_grpc.add_TraceServiceServicer_to_server(receiver, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        spawn_agent(exporting_to(port) | {"OTEL_EXPORTER_OTLP_PROTOCOL": " GRPC"})
        space.run(metadata={"annotations": {"mock.vknode/pull-error": "not found"}})
        space.wait_reason("ImagePullBackOff")
        space.delete(grace=0)
        assert attributes(receiver.wait_for_start())["k8s.pod.status.phase"] == "Pending"
    finally:
        server.stop(0).wait()


def test_a_receiver_that_never_answers_holds_up_neither_pods_nor_the_exit(space, spawn_agent):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(30)
        patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "8"}
        patient |= {"OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "8"}
        agent = spawn_agent(exporting_to(mute.getsockname()[1]) | patient)
        space.run("first")
        with mute.accept()[0]:
            for number in range(5):
                space.run(f"p{number}")
                space.wait_ready(f"p{number}")
            agent.terminate()
            assert agent.wait(10) == 0


def test_without_the_variables_nothing_is_imported(space, spawn_agent):
    agent = spawn_agent({"PYTHONPROFILEIMPORTTIME": "1"})
    space.run()
    space.wait_ready()
    assert "vknode.telemetry.traces" in agent.output
    assert "opentelemetry" not in agent.output


def test_without_the_extra_the_variables_only_cause_a_warning(api, name, spawn_agent, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ImportError")
    agent = spawn_agent({"OTEL_TRACES_EXPORTER": "console", "PYTHONPATH": str(tmp_path)})
    assert "otel" in agent.wait_logged("traces.unavailable")["hint"]
    api.wait_ready(name)


def test_an_unknown_exporter_is_named(spawn_agent):
    agent = spawn_agent({"OTEL_TRACES_EXPORTER": "otpl"})
    assert agent.wait(30) == 2
    assert "OTEL_TRACES_EXPORTER: no exporter 'otpl'" in agent.output
