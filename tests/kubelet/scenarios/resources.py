"""Requests and limits, of containers and of pods, and resizing them."""

from tests.kubelet.manifests import idle, sh
from tests.kubelet.points import Point, condition, failed, idling, ready, restarts
from tests.kubelet.scenario import DOCKER, one_pod, scenario
from tests.support.engines import EXCEED_MEMORY

# Each reads cgroup v2's file, or else v1's.
MEMORY = "cd /sys/fs/cgroup; cat memory.max 2> /dev/null || cat memory/memory.limit_in_bytes"
QUOTA = "cd /sys/fs/cgroup; cut -d ' ' -f 1 cpu.max 2> /dev/null || cat cpu/cpu.cfs_quota_us"
WEIGHT = "cd /sys/fs/cgroup; cat cpu.weight 2> /dev/null || cat cpu/cpu.shares"
SMALL = {"cpu": "10m", "memory": "16Mi"}

one_pod(
    "limits_and_requests_reach_the_cgroup",
    sh(
        f"{MEMORY}; {QUOTA}; {WEIGHT}",
        resources={"requests": {"cpu": "50m"}, "limits": {"cpu": "500m", "memory": "64Mi"}},
    ),
    shows=("main.log: 67108864", "main.log: 50000", "qosClass: Burstable"),
    on=DOCKER,
)
one_pod(
    "a_container_without_requests_has_the_least_weight",
    sh(f"{MEMORY}; {QUOTA}; {WEIGHT}"),
    shows="qosClass: BestEffort",
    on=DOCKER,
)
one_pod(
    "equal_requests_and_limits_are_guaranteed",
    sh("echo ran", resources={"limits": {"cpu": "300m", "memory": "64Mi"}}),
    shows="qosClass: Guaranteed",
)
one_pod(
    "exceeding_the_memory_limit_kills",
    sh(EXCEED_MEMORY, resources={"limits": {"memory": "32Mi"}}),
    until=failed,
    shows="terminated OOMKilled 137",
    on=DOCKER,
)
one_pod(
    "the_pods_limits_bind_a_container_without_its_own",
    sh(f"{MEMORY}; {QUOTA}"),
    sh(MEMORY, "other", resources={"requests": SMALL, "limits": {"memory": "32Mi"}}),
    resources={"requests": SMALL, "limits": {"cpu": "500m", "memory": "96Mi"}},
    shows=("main.log: 100663296", "main.log: 50000", "other.log: 33554432"),
    on=DOCKER,
)


@scenario("cpu: 20m")
def a_container_is_resized_in_place(trial):
    def cpu(seen):
        return seen.container("main").get("resources", {}).get("requests", {}).get("cpu")

    trial.run(idle(resources={"requests": SMALL}))
    trial.wait(ready & idling)
    larger = {"name": "main", "resources": {"requests": {"cpu": "20m"}}}
    trial.patch({"spec": {"containers": [larger]}}, subresource="resize")
    resized = Point("the new request", lambda seen: cpu(seen) == "20m")
    answered = resized & ~condition("PodResizeInProgress") | condition("PodResizePending")
    trial.observe(answered)
    trial.note("cpu", cpu(trial.wait(answered)))


@scenario(
    "PodResizePending: True Infeasible", "main.restartCount: 0", racy=("*/observedGeneration",)
)
def a_resize_beyond_the_node_is_infeasible(trial):
    trial.run(idle(resources={"requests": SMALL}))
    trial.wait(ready & idling)
    larger = {"name": "main", "resources": {"requests": {"cpu": "1000"}}}
    trial.patch({"spec": {"containers": [larger]}}, subresource="resize")
    trial.observe(condition("PodResizePending"))


def resize(trial, **resources):
    trial.patch(
        {"spec": {"containers": [{"name": "main", "resources": resources}]}}, subresource="resize"
    )


def has_memory_limit(amount):
    def reached(seen):
        return seen.container("main").get("resources", {}).get("limits", {}).get("memory") == amount

    return Point(f"the limit {amount}", reached) & ~condition("PodResizeInProgress")


@scenario("main.restartCount: 1", on=DOCKER, racy=("*/main.log",))
def a_resize_policy_restarts_the_container(trial):
    policy = [{"resourceName": "memory", "restartPolicy": "RestartContainer"}]
    limited = {"requests": SMALL, "limits": {"memory": "32Mi"}}
    trial.run(idle(resources=limited, resizePolicy=policy), restartPolicy="Always")
    trial.wait(ready & idling)
    resize(trial, limits={"memory": "48Mi"})
    trial.observe(has_memory_limit("48Mi") & restarts(1) & ready & idling)


@scenario("memory: 50331648", "quota: 30000", "main.restartCount: 0", on=DOCKER)
def new_limits_reach_the_cgroup_of_a_running_container(trial):
    trial.run(idle(resources={"requests": SMALL, "limits": {"cpu": "200m", "memory": "32Mi"}}))
    trial.wait(ready & idling)
    resize(trial, limits={"cpu": "300m", "memory": "48Mi"})
    trial.observe(has_memory_limit("48Mi"))
    trial.note("memory", trial.kubectl("exec", "pod", "--", "sh", "-c", MEMORY))
    trial.note("quota", trial.kubectl("exec", "pod", "--", "sh", "-c", QUOTA))
