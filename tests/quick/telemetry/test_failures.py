import time

from vknode.telemetry.failures import FailureLog, Throttled


def test_a_lasting_failure_is_logged_when_it_begins_changes_and_ends(logs):
    failures = FailureLog("write")
    for cause in ("a", "a", "b", "b"):
        failures.failed(cause)
    failures.succeeded()
    failures.succeeded()
    said = [(line["event"], line.get("error")) for line in logs]
    assert said == [("write_failed", "a"), ("write_failed", "b"), ("write_recovered", None)]


def test_a_fleet_says_the_same_thing_ten_times_a_minute(logs, monkeypatch):
    log = Throttled()
    for now in (0, 59, 60):
        monkeypatch.setattr(time, "monotonic", lambda now=now: now)
        for _ in range(100):
            log.warning("common", at=now)
        log.info("rare")
    assert [line["at"] for line in logs.named("common")] == [0] * 10 + [60] * 10
    assert len(logs.named("rare")) == 3
