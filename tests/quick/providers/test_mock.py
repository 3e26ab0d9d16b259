"""What the mock can be told to simulate."""

import math
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.api import condition, seconds
from tests.support.space import container, status_of, terminated, waiting
from tests.support.waiting import until
from vknode import ConfigError, Ended, MockProvider, Run, Running
from vknode.backend.loading import provider_config
from vknode.podspec.values import parse_quantity
from vknode.providers.mock.behaviour import behaviour_of
from vknode.providers.mock.container import SimulatedContainer
from vknode.providers.mock.script import Script, script_of

NEVER = {"restartPolicy": "Never"}
PROBE = {"tcpSocket": {"port": 1}, "periodSeconds": 1, "failureThreshold": 1}
START = datetime(2030, 1, 1, tzinfo=UTC)


def told(**keys):
    return {"annotations": {f"mock.vknode/{k.replace('_', '-')}": v for k, v in keys.items()}}


def script(metadata=None, *, rules=(), seed=0, of="main", attempt=0, name="p", **spec):
    metadata = {"namespace": "ns", "name": name, **(metadata or {})}
    pod = {"metadata": metadata, "spec": {"containers": [container()], **spec}}
    config = provider_config(MockProvider, {"rules": rules})
    run = Run(key=f"vk1-{'0' * 10}-{'0' * 16}-0-0-{attempt}", container=of)
    given = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    limits = {name: float(parse_quantity(text)) for name, text in given.items()}
    return script_of(run, pod, behaviour_of(pod, config.rules, of), seed, limits)


def end_of(found):
    return found.duration, found.exit_code, found.reason


def test_ranges_and_failure_rates_are_spread_and_follow_from_the_seed():
    def draws(seed):
        metadata = told(run_for="10s .. 20s", failure_rate="25%", exit_code="7")
        return [end_of(script(metadata, seed=seed, name=f"p{n}")) for n in range(400)]

    assert draws(1) == draws(1) != draws(2)
    durations, codes, _ = zip(*draws(1), strict=True)
    assert 10 <= min(durations) < 10.5 < 19.5 < max(durations) <= 20
    assert set(codes) == {0, 7}
    assert 75 < codes.count(7) < 125


def test_crashes_end_after_so_many_attempts():
    ends = [end_of(script(told(crashes="2"), attempt=attempt)) for attempt in range(3)]
    assert ends == [(1, 1, ""), (1, 1, ""), (math.inf, 0, "")]


def test_limits_throttle_cpu_and_kill_for_memory():
    limited = [container(resources={"limits": {"cpu": "200m", "memory": "1Gi"}})]
    within = script(told(cpu="2", memory="1Gi"), containers=limited)
    assert (within.cores, within.memory, within.duration) == (0.2, 2**30, math.inf)
    assert end_of(script(told(memory="2Gi"), containers=limited)) == (1, 137, "OOMKilled")


def test_only_the_named_containers_follow_and_by_default_only_the_main_ones():
    inits = {"initContainers": [container("init")]}
    assert script(told(exit_code="3"), of="init", **inits).exit_code == 0
    named = told(exit_code="3", containers="Init, ")
    assert [script(named, of=name, **inits).exit_code for name in ("init", "main")] == [3, 0]


@pytest.mark.parametrize(("policy", "duration"), [("Never", 1), ("Always", math.inf)])
def test_a_hook_of_helm_ends_by_itself(policy, duration):
    hook = {"annotations": {"helm.sh/hook": "test"}}
    assert script(hook, restartPolicy=policy).duration == duration


@pytest.mark.parametrize(
    ("policy", "duration"), [("Never", 1), ("OnFailure", 1), ("Always", math.inf)]
)
def test_an_init_container_with_a_restart_policy_ends_unless_it_is_a_sidecar(policy, duration):
    inits = [container("init", restartPolicy=policy)]
    assert script(of="init", initContainers=inits).duration == duration


def test_later_rules_beat_earlier_ones_and_annotations_beat_all():
    rules = [
        {"cpu": 1, "memory": "1Mi", "log": "all"},
        {"namespace": "ns", "selector": "app in (a,b)", "cpu": "2", "log": "app"},
        {"namespace": "other", "log": "other"},
        {"selector": {"app": "b"}, "log": "b"},
    ]
    found = script({"labels": {"app": "a"}, **told(cpu="3")}, rules=rules)
    assert (found.cores, found.memory, found.log) == (3, 2**20, "app")
    assert script({"labels": {"app": "b"}}, rules=rules).log == "b"
    assert script(rules=rules).log == "all"


def test_annotations_may_be_typed_loosely():
    loose = {"mock.vknode/Exit_Code": " 3\r\n", "mock.vknode/run-for": "1M 30S"}
    loose |= {"mock.vknode/failing-probes": "Liveness, ", "mock.vknode/oom-kill": " No "}
    clean = told(exit_code="3", run_for="90", failing_probes="liveness")
    assert script({"annotations": loose}) == script(clean)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("exitcode", "1", r"exitcode: there is no such key \(is it exit-code\?\)"),
        ("exit-code", "256", "exit-code.*256.*255"),
        ("run-for", "2s..1s", "run-for.*is not a duration"),
        ("stop-delay", "nan", "stop-delay.*is not a duration"),
        ("failure-rate", "25", "failure-rate.*is not a share"),
        ("failing-probes", "health", "failing-probes.*health.*'liveness'"),
        ("memory", "lots", "memory.*is not a quantity"),
        ("oom-kill", "maybe", "oom-kill.*boolean"),
    ],
)
def test_an_unknown_key_or_a_bad_value_is_named(key, value, message):
    with pytest.raises(ValueError, match=f"^mock.vknode/{message}"):
        script({"annotations": {f"mock.vknode/{key}": value}})
    with pytest.raises(ConfigError, match=f"--provider-config rules.1.*{message}"):
        script(rules=[{}, {key: value}])


def test_a_container_that_the_pod_lacks_is_named():
    with pytest.raises(ValueError, match="containers: the pod has no container 'mian'"):
        script(told(containers="mian"))


def after(seconds):
    return START + timedelta(seconds=seconds)


def test_an_edit_changes_the_future_and_keeps_the_past():
    simulated = SimulatedContainer("c", "i", Script(cores=1, log="a\nb"), START)
    simulated.edit(Script(cores=2, log="c"), after(10))
    assert simulated.usage(after(15)).cpu_seconds == 20
    simulated.edit(Script(log="c", duration=1), after(20))
    assert simulated.state(after(20)).finished_at == after(20)
    lines = [(chunk.data, chunk.time) for chunk in simulated.log(after(30))]
    assert lines == [(b"a\n", START), (b"b\n", START), (b"c\n", after(10))]


@pytest.mark.parametrize(("kill_at", "code", "ends_at"), [(None, 0, 15), (12, 137, 12)])
def test_a_slow_stop_ends_by_itself_or_is_killed(kill_at, code, ends_at):
    simulated = SimulatedContainer("c", "i", Script(stop_delay=5), START)
    simulated.stop(30, after(10))
    simulated.stop(20, after(11))
    assert isinstance(simulated.state(after(11)), Running)
    if kill_at:
        simulated.stop(0, after(kill_at))
    assert isinstance(end := simulated.state(after(20)), Ended)
    assert (end.exit_code, end.finished_at) == (code, after(ends_at))


def test_failures_go_through_the_real_state_machine(api, space, start_agent):
    start_agent(provider_config={"rules": [{"selector": "app=job", "oom-kill": "true"}]})
    space.workload("jobs", "job", NEVER, backoffLimit=0)
    space.run("pull", told(pull_error="manifest unknown"))
    space.run("typo", told(exitcode="1"))
    space.run("dead", told(failing_probes="liveness"), containers=[container(livenessProbe=PROBE)])
    space.run("slow", told(stop_delay="1h"), terminationGracePeriodSeconds=2)

    assert "exitcode" in waiting(space.wait_reason("InvalidAnnotation", "typo"))["message"]
    api.patch(space.path("pods", "typo"), {"metadata": told(exitcode=None)})
    pod = space.wait_ready("slow")
    assert status_of(pod)["imageID"].startswith("example.invalid/app@sha256:")
    api.patch(space.path("pods", "slow"), {"metadata": {"finalizers": ["example.com/hold"]}})
    asked = seconds(space.delete("slow")["metadata"]["deletionTimestamp"]) - 2
    end = terminated(space.wait(terminated, "the kill", "slow"))
    assert (end["exitCode"], seconds(end["finishedAt"]) - asked >= 1) == (137, True)
    api.patch(space.path("pods", "slow"), {"metadata": {"finalizers": None}})

    assert "manifest unknown" in waiting(space.wait_reason("ImagePullBackOff", "pull"))["message"]
    space.wait(lambda pod: status_of(pod).get("restartCount"), "a restart", "dead")
    until(lambda: space.events("Unhealthy"), "the probe's Event")
    until(lambda: condition(space.get("jobs", "job"), "Failed"), "the Job to fail")
    (pod,) = (pod for pod in space.pods() if "labels" in pod["metadata"])
    assert (terminated(pod)["reason"], terminated(pod)["exitCode"]) == ("OOMKilled", 137)
    space.wait_ready("typo")


def test_an_edit_reaches_a_running_pod(control_plane, api, space, start_agent):
    def edit(**keys):
        api.patch(space.path("pods", "p"), {"metadata": told(**keys)})

    start_agent()
    space.run(containers=[container(readinessProbe=PROBE, livenessProbe=PROBE)], **NEVER)
    space.wait_ready()
    edit(failing_probes="readiness", log="unwell")
    space.wait(lambda pod: condition(pod)["status"] == "False", "the probe to fail")
    edit(failing_probes=None)
    space.wait_ready()
    edit(cpu="much")
    (event,) = until(lambda: space.events("InvalidAnnotation"), "the Warning")
    assert "cpu: 'much'" in event["message"]
    edit(cpu=None, exit_code="4")
    assert terminated(space.wait_phase("Failed"))["exitCode"] == 4
    assert (
        control_plane.kubectl("-n", space.name, "logs", "p") == "mock: main has started\nunwell\n"
    )


def test_a_nodes_annotations_set_its_conditions(api, name, start_agent):
    def edit(**keys):
        api.patch(f"/api/v1/nodes/{name}", {"metadata": told(**keys)})

    def wait_for(*expected):
        def true():
            conditions = api.node(name)["status"]["conditions"]
            return {entry["type"] for entry in conditions if entry["status"] == "True"}

        until(lambda: true() == set(expected), f"the conditions {expected}")

    start_agent()
    api.wait_ready(name)
    edit(disk_pressure="true")
    wait_for("Ready", "DiskPressure")
    edit(disk_pressure="false", memory_pressure="True", pid_pressure="yes", not_ready="true")
    wait_for("MemoryPressure", "PIDPressure")
    edit(notready="true")
    wait_for("Ready", "InvalidAnnotation")
    assert "is it not-ready?" in condition(api.node(name), "InvalidAnnotation")["message"]
    edit(notready=None, memory_pressure=None, pid_pressure=None, not_ready=None)
    wait_for("Ready")


@pytest.mark.parametrize("strict", [False, True])
def test_only_a_strict_mock_admits_waits_for_volumes_and_writes_a_kubelets_events(
    api, space, start_agent, strict
):
    def mounting(name, **source):
        mounts = [{"name": "v", "mountPath": "/v"}]
        space.run(
            name, containers=[container(volumeMounts=mounts)], volumes=[{"name": "v", **source}]
        )

    def reasons(name):
        events = api.get(f"{space.path('events')}?fieldSelector=involvedObject.name={name}")[
            "items"
        ]
        return {event["reason"] for event in events}

    start_agent(provider_config={"strict": strict})
    mounting("claim", persistentVolumeClaim={"claimName": "data"})
    mounting("files", configMap={"name": "settings"})
    space.run("big", containers=[container(resources={"requests": {"cpu": "65"}})])
    space.run("plain")
    expected = {"Pulling", "Pulled", "Created", "Started"} if strict else {"Started"}
    until(lambda: reasons("plain") == expected, "the Events")
    if not strict:
        assert all(space.wait_ready(name) for name in ("claim", "files", "big"))
        return
    assert space.wait_phase("Failed", "big")["status"]["reason"] == "OutOfcpu"
    for missing in ('Claim "data" not found', '"settings" not found'):
        until(lambda text=missing: text in str(space.events("FailedMount")), missing)
    assert [space.pod(name)["status"]["phase"] for name in ("claim", "files")] == ["Pending"] * 2
    space.create("configmaps", "settings")
    space.wait_ready("files")
