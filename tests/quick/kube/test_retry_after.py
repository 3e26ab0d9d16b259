"""Waiting as the server says: exactly, in virtual time, and then in front of a real server."""

import json
from contextlib import asynccontextmanager
from itertools import pairwise
from types import SimpleNamespace

import anyio
import pytest

from tests.shared.throttled_watch import check_a_throttled_watch
from vknode import Settings
from vknode.cli.doctor.checks import run_checks
from vknode.concurrency.leader_deadline import leader_deadline
from vknode.kube import client as client_module
from vknode.kube.cluster import wait_for_cluster
from vknode.kube.connection import connect
from vknode.kube.errors import ApiError
from vknode.kube.kubeconfig import Target
from vknode.telemetry.failures import FailureLog

TARGET = Target("c", {"server": "http://127.0.0.1:1"}, {})


class Refusals:
    """Stands in for the pool of connections, and refuses once for each `Retry-After` it has."""

    def __init__(self, headers):
        self.headers = list(headers)
        self.times = []

    async def request(self, *arguments, **options):
        async def read():
            return b"{}"

        self.times.append(round(anyio.current_time(), 1))
        if not self.headers:
            return SimpleNamespace(status=200, headers={}, read=read)
        return SimpleNamespace(status=429, headers={"Retry-After": self.headers.pop(0)}, read=read)

    async def close(self):
        pass


@pytest.fixture
def refusing(monkeypatch):
    @asynccontextmanager
    async def refusing(*headers):
        pool = Refusals(headers)
        monkeypatch.setattr(client_module, "Pool", lambda *_: pool)
        async with connect(lambda: TARGET) as connection:
            yield connection, pool.times

    return refusing


@pytest.mark.parametrize("client", ["requests", "watches"])
@pytest.mark.parametrize(
    ("told", "waited"),
    [("11", 11), ("120", 120), ("86400", 300), pytest.param("9" * 5000, 300, id="endless")],
)
async def test_a_long_retry_after_is_waited_out_up_to_five_minutes(
    refusing, logs, client, told, waited
):
    async with refusing(told) as (connection, times):
        assert await getattr(connection, client).get("/x") == {}
    assert times == [0, waited]
    assert [line["seconds"] for line in logs.named("api.told_to_wait")] == [waited]


@pytest.mark.parametrize("told", [8, 32])
async def test_a_callers_own_retries_never_come_before_the_time_told(refusing, told):
    failures = FailureLog("connect")
    async with refusing(*[str(told)] * 1000) as (connection, times):
        with anyio.move_on_after(600):
            await wait_for_cluster(connection.requests, TARGET, [], failures)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert round(min(gaps), 1) == told
    assert "429" in failures.cause


async def test_a_heartbeat_keeps_its_deadline_while_other_requests_wait(refusing):
    async with refusing("60", "60") as (connection, times), anyio.create_task_group() as tasks:
        tasks.start_soon(connection.requests.get, "/x")
        with pytest.raises(ApiError, match="429"):
            await connection.heartbeats.get("/x")
        assert anyio.current_time() == pytest.approx(10)
    assert times == [0, 0, 60]


async def test_a_request_that_waits_is_not_sent_once_the_leaders_term_is_over(refusing):
    async with refusing("60") as (connection, times):
        with leader_deadline(30) as term:
            await connection.requests.get("/x")
        await anyio.sleep(100)
    assert term.cancelled_caught
    assert times == [0]


async def test_doctor_reports_a_throttling_server_rather_than_wait_for_it(monkeypatch, tmp_path):
    pool = Refusals(["300"] * 100)
    monkeypatch.setattr(client_module, "Pool", lambda *_: pool)
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": TARGET.server}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "current-context": "c",
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig))
    findings = []
    await run_checks(Settings(kubeconfig=tmp_path / "kubeconfig"), findings.append)
    assert "429" in findings[-1].text
    assert anyio.current_time() < 60


@pytest.mark.real_time
@pytest.mark.parametrize("told", [0])
async def test_a_throttled_watch_misses_nothing_on_a_real_server_and_needs_no_list(
    control_plane, space, tmp_path, told
):
    await check_a_throttled_watch(control_plane, space, tmp_path, told)
