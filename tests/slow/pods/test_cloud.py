"""A back end that is slow, limits its rate, fails and pre-empts."""

import time
from functools import partial

from tests.support.agents import metric
from tests.support.api import condition
from tests.support.space import terminated
from tests.support.waiting import until


def test_one_name_re_created_100_times_never_mixes_up_its_pods(space, start_agent, cloud):
    cloud.provider.idempotent_start = True
    cloud.faults["after start"] = [0.05] * 1000
    start_agent(cloud.provider)
    # Without a finalizer, the API server itself can mix them up: see Pods in docs/architecture.md.
    held = {"finalizers": ["vknode.test/hold"]}
    release = partial(space.api.patch, space.path("pods", "p"), {"metadata": {"finalizers": None}})
    space.run(metadata=held)
    space.wait_ready()
    for _ in range(100):
        space.delete(grace=1)
        space.delete(grace=0)
        release()
        created = space.run(metadata=held)
        time.sleep(0.02)
        pod = space.pod()
        assert "deletionTimestamp" not in pod["metadata"]
        assert not terminated(pod)
        if record := condition(pod, "vknode/Run"):
            (key,) = (
                k
                for k, instance in cloud.instances.copy().items()
                if instance.pod.uid == created["metadata"]["uid"]
            )
            assert key in record["message"]
    release()
    space.wait_ready()
    until(lambda: len(cloud.instances) == 1, "the old runs to go")
    assert cloud.only().pod.uid == created["metadata"]["uid"]


def test_200_pods_that_are_slow_to_start_or_stop_hold_up_no_other(space, start_agent, cloud, logs):
    cloud.faults["start"] = [0] * 100 + [600] * 100
    cloud.faults["stop"] = [600] * 100
    cloud.provider.call_timeout, cloud.provider.max_concurrent_starts = 3600, None
    start_agent(cloud.provider, metrics_addr="127.0.0.1:0", drain_timeout="100ms")
    for number in range(100):
        space.run(f"stops-{number}", automountServiceAccountToken=False)
    until(lambda: cloud.calls["after start"] == 100, "the first hundred")
    for number in range(100):
        space.delete(f"stops-{number}")
        space.run(f"starts-{number}", automountServiceAccountToken=False)
    until(lambda: (cloud.calls["start"], cloud.calls["stop"]) == (200, 100), "200 slow calls")
    space.run()
    space.wait_ready()

    port = logs.named("health.listening")[0]["port"]
    until(lambda: metric(port, "vknode_pods", phase="Pending") == 100, "only the slow starts")
    assert metric(port, "vknode_pod_queue_wait_seconds_count") > 200
    assert metric(port, "vknode_pod_queue_depth") < 100
    assert metric(port, "vknode_provider_call_duration_seconds_count", method="start") > 100
