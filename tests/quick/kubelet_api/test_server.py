"""The kubelet port itself, with the mock behind it."""

import base64
import json
import socket
import ssl
import time
from datetime import timedelta

import anyio
import pytest
from cryptography import x509

from tests.support.api import audit
from tests.support.kubelet import Kubelet, samples
from tests.support.relays import intermediate
from tests.support.space import container
from tests.support.waiting import until
from vknode import ConfigError, MockProvider
from vknode.kubelet_api import csr, server
from vknode.system import clock, connections, pki


@pytest.fixture
def serve(start_agent, api, name, logs):
    def serve(provider=None, **settings):
        start_agent(provider, **settings)
        node = api.wait_ready(name)
        return node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]

    return serve


def test_unknown_callers_get_401_and_too_few_permissions_403(
    serve, control_plane, api, name, space
):
    port, logs = serve(), f"/containerLogs/{name}/p/main"
    space.run()
    space.wait_ready()
    paths = ["/healthz", "/pods", "/runningpods/", "/stats/summary", "/metrics/resource", logs]
    paths += [f"/exec/{name}/p/main", f"/attach/{name}/p/main", f"/portForward/{name}/p"]

    def codes(**who):
        return [Kubelet(port, **who).get(path)[0] for path in paths]

    def allowed(user, resource, node):
        api.grant(
            user,
            [
                {
                    "apiGroups": [""],
                    "resources": [resource],
                    "resourceNames": [node],
                    "verbs": ["get"],
                }
            ],
        )

    assert Kubelet(port).get("/a" * 100_000)[0] == 414
    assert codes() == codes(token="forged") == [401] * 9
    allowed(f"elsewhere-{name}", "nodes/proxy", "other")
    allowed(f"reader-{name}", "nodes/proxy", name)
    allowed(f"system:serviceaccount:{name}:default", "nodes/metrics", name)
    token = control_plane.kubectl("-n", name, "create", "token", "default").strip()
    assert codes(token=token) == [403] * 4 + [200] + [403] * 4
    assert codes(kubeconfig=control_plane.kubeconfig_for(f"elsewhere-{name}")) == [403] * 9
    reader = control_plane.kubeconfig_for(f"reader-{name}")
    assert codes(kubeconfig=reader) == [200, 200, 200, 403, 403, 200, 403, 403, 403]

    def reviews():
        return sum(
            "reviews" in request["requestURI"]
            for request in audit(control_plane, f"system:node:{name}")
        )

    before = reviews()
    assert codes(kubeconfig=reader) + codes(token=token)
    assert reviews() == before
    assert all(
        e["responseStatus"]["code"] != 403 for e in audit(control_plane, f"system:node:{name}")
    )


def test_a_certificate_from_another_ca_is_no_identity(serve, kubelet, tmp_path):
    (tmp_path / "ca").write_bytes(pki.issue("other").certificate_pem)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        kubelet(serve(client_ca_file=tmp_path / "ca")).get("/healthz")


def test_a_client_ca_need_not_be_self_signed(serve, tmp_path):
    def pods_for(issuer):
        client, pair = Kubelet(port), pki.issue("admin", issuer=issuer, groups=["system:masters"])
        with pki.as_file(pair.certificate_pem) as certificate, pki.as_file(pair.key_pem) as key:
            client.tls.load_cert_chain(certificate, key)
        return client.get("/pods")

    trusted = intermediate(root := pki.issue("root"))
    (tmp_path / "ca").write_bytes(trusted.certificate_pem)
    port = serve(client_ca_file=tmp_path / "ca")
    assert pods_for(trusted)[0] == 200
    with pytest.raises((ssl.SSLError, ConnectionError)):
        pods_for(root)


def test_pods_and_usage_are_served_without_secrets(serve, kubelet, space, name):
    client = kubelet(serve())
    space.create("secrets", "s", stringData={"key": "hunter2"})
    space.run(containers=[container(envFrom=[{"secretRef": {"name": "s"}}])])
    space.run("later", {"annotations": {"mock.vknode/start-delay": "1h"}})
    space.wait_ready()
    space.wait_reason("ContainerCreating", "later")
    text = client.get("/pods")[1]
    assert (len(json.loads(text)["items"]), "hunter2" in text) == (2, False)
    assert len(json.loads(client.get("/runningpods/")[1])["items"]) == 1
    summary = json.loads(client.get("/stats/summary")[1])
    assert (summary["node"]["nodeName"], summary["pods"][0]["podRef"]["name"]) == (name, "p")
    found = samples(client.get("/metrics/resource")[1])
    for level, of in (("node", None), ("container", "main")):
        for metric in ("cpu_usage_seconds_total", "memory_working_set_bytes"):
            sample = found[f"{level}_{metric}", of]
            assert sample.value > 0
            assert abs(float(sample.timestamp) - time.time()) < 60
    assert found["container_start_time_seconds", "main"].labels == {
        "namespace": name,
        "pod": "p",
        "container": "main",
    }
    assert "waiting to start" in client.get(f"/containerLogs/{name}/later/main")[1]
    assert "no running container" in client.get(f"/portForward/{name}/later")[1]


def test_the_mock_has_logs_and_says_that_it_cannot_exec(serve, control_plane, space, name):
    serve()
    space.run()
    space.wait_ready()
    assert control_plane.kubectl("-n", name, "logs", "p") == "mock: main has started\n"
    with pytest.raises(RuntimeError, match="provider mock does not support exec"):
        control_plane.kubectl("-n", name, "exec", "p", "--", "true")
    with pytest.raises(RuntimeError, match="no previous instance"):
        control_plane.kubectl("-n", name, "logs", "p", "--previous")


def test_a_quiet_log_outlasts_every_timeout_and_ends_when_its_reader_leaves(
    serve, kubelet, space, name, monkeypatch
):
    ended = []

    class Quiet(MockProvider):
        async def logs(self, run, options):
            try:
                async for chunk in super().logs(run, options):
                    yield chunk
            finally:
                ended.append(run)

    monkeypatch.setattr(server, "_KEEP_ALIVE", 0.5)
    client = kubelet(serve(Quiet, stream_idle_timeout="200ms"))
    space.run()
    space.wait_ready()
    idle, follow = client.connect(), client.connect()
    follow.request("GET", f"/containerLogs/{name}/p/main?follow=true")
    response = follow.getresponse()
    assert response.readline()
    for _ in range(3):
        idle.connect()
        assert idle.sock.recv(1) == b""
        idle.close()
    assert not ended
    response.close()
    follow.close()
    until(lambda: ended, "the provider's generator to be closed")


def test_certificate_files_are_read_again_and_a_half_written_pair_is_not_used(
    serve, tmp_path, logs
):
    files = {"tls_cert_file": tmp_path / "crt", "tls_private_key_file": tmp_path / "key"}
    old, new = pki.issue("old"), pki.issue("new")
    files["tls_cert_file"].write_bytes(old.certificate_pem)
    files["tls_private_key_file"].write_bytes(old.key_pem)
    client = Kubelet(serve(**files))
    files["tls_cert_file"].write_bytes(new.certificate_pem)
    until(lambda: logs.named("certificate.reload_failed"), "the mismatch to be noticed")
    assert x509.load_der_x509_certificate(client.certificate()) == old.certificate
    files["tls_private_key_file"].write_bytes(new.key_pem)
    until(
        lambda: x509.load_der_x509_certificate(client.certificate()) == new.certificate, "the new"
    )


def test_a_certificate_that_cannot_be_used_is_bad_configuration(start_agent, tmp_path):
    (file := tmp_path / "file").write_text("nonsense")
    error = start_agent(tls_cert_file=file, tls_private_key_file=file).failure()
    assert (type(error), "--tls-cert-file" in str(error)) == (ConfigError, True)


def test_pods_run_while_a_request_is_unapproved_and_its_certificate_is_renewed(
    serve, control_plane, space, logs, monkeypatch
):
    monkeypatch.setattr(csr, "_RENEW_AT", 0)
    monkeypatch.setattr(csr, "_LEAST_INTERVAL", 0.5)
    client, seen = Kubelet(serve(rotate_server_certificates=True)), set()
    space.run()
    space.wait_ready()
    for count in (1, 2):
        until(lambda n=count: len(logs.named("certificate.unapproved")) == n, "a request")
        control_plane.kubectl(*logs.named("certificate.unapproved")[-1]["hint"].split()[1:])
        until(lambda n=count: len(logs.named("certificate.issued")) == n, "its certificate")
        seen.add(x509.load_der_x509_certificate(client.certificate()))
    assert [certificate.issuer.rfc4514_string() for certificate in seen] == ["CN=vknode-dev"] * 2


async def test_a_request_that_is_approved_but_never_signed_is_explained(logs):
    class Client:
        async def get(self, *_):
            return {"metadata": {"name": "r"}, "status": {"conditions": [{"type": "Approved"}]}}

        create = get

        async def is_allowed(self, _):
            return False

    with anyio.move_on_after(3600):
        await csr.CertificateRequests(Client(), "n", ["127.0.0.1"], "a.io/b").rotate(None)
    (line,) = logs.named("certificate.unsigned")
    assert "--tls-cert-file" in line["hint"]


async def test_a_certificate_is_renewed_at_70_percent_of_its_life():
    signed, times = pki.issue("n", lifetime=timedelta(hours=100)).certificate_pem, []

    class Client:
        async def create(self, *_):
            return {"metadata": {"name": "r"}, "status": {"certificate": base64.b64encode(signed)}}

        async def is_allowed(self, _):
            return False

    requests = csr.CertificateRequests(Client(), "n", ["127.0.0.1"], "a.io/b")
    with anyio.move_on_after(100 * 3600):
        await requests.rotate(lambda _: times.append(anyio.current_time()))
    assert [round(moment / 3600) for moment in times] == [0, 70]


async def test_a_long_sleep_counts_the_time_of_a_suspend(monkeypatch):
    epoch = clock.now()
    monkeypatch.setattr(clock, "now", lambda: epoch + timedelta(days=anyio.current_time() > 100))
    await clock.sleep_through_suspend(10 * 3600)
    assert anyio.current_time() == 120


def test_a_client_that_begins_no_handshake_is_hung_up_on(serve, monkeypatch):
    monkeypatch.setattr(connections, "_HANDSHAKE_TIMEOUT", 0.2)
    with socket.create_connection(("127.0.0.1", serve()), timeout=30) as silent:
        assert silent.recv(1) == b""


def test_a_port_in_use_is_named_and_loopback_draws_a_warning(start_agent, logs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--kubelet-port" in str(start_agent(kubelet_port=taken.getsockname()[1]).failure())
    assert logs.named("node.loopback_address")
