"""A fleet under pod churn, the faults that can hit it, and what must be true afterwards."""

import json
import signal
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

from tests.support.agents import AgentProcess, metric
from tests.support.api import Api, condition, edited, seconds
from tests.support.batch import Scheduler
from tests.support.space import Space
from tests.support.waiting import until
from vknode.contract.run import pod_stem

NODES = 3
TERMINAL = ("Succeeded", "Failed")


class World:
    def __init__(self, plane, gateway, directory, random):
        self.plane, self.gateway, self.directory, self.random = plane, gateway, directory, random
        self.api, self.scheduler = Api(plane.kubeconfig), Scheduler(directory / "jobs")
        self.space = Space(self.api, "churn")
        self.owner = self.api.get("/api/v1/namespaces/default/services/kubernetes")["metadata"][
            "uid"
        ]
        self.once, self.ended, self.agents = set(), {}, []
        self._paused_agents, self._ending = {}, []
        self._write("token", gateway.token)
        self._write("jobs/mode", "")
        self._write("batch.json", json.dumps({"directory": str(directory / "jobs")}))
        user, server = {"tokenFile": str(directory / "token")}, f"https://127.0.0.1:{gateway.port}"
        edited(plane.kubeconfig, directory / "kubeconfig", user=user, server=server)

    def start_agent(self):
        settings = {
            "kubeconfig": self.directory / "kubeconfig",
            "nodes": NODES,
            "provider": "tests.support.batch:FlakyBatch",
            "provider_config": self.directory / "batch.json",
            "kubelet_port": 0,
            "lease_duration": "5s",
            "drain_timeout": "5s",
            "metrics_addr": "127.0.0.1:0",
            **dict.fromkeys(("lease_renew_interval", "ping_interval", "full_resync_period"), "1s"),
        }
        self.agents.append(AgentProcess(settings, self.directory / f"log-{len(self.agents)}"))

    def churn(self, steps):
        random, space = self.random, self.space
        for _ in range(steps):
            name, jobs = f"pod-{random.randrange(20)}", sorted(self.scheduler.jobs())
            if name not in {pod["metadata"]["name"] for pod in self.pods()}:
                policy = random.choice(["Never", "Never", "OnFailure", "Always"])
                node = f"vknode-{random.randrange(NODES)}"
                pod = space.run(
                    name, nodeName=node, restartPolicy=policy, terminationGracePeriodSeconds=1
                )
                self.once |= {self._stem(pod)} if policy == "Never" else set()
            elif random.random() < 0.5 or not jobs:
                space.delete(name, grace=random.choice([None, None, 0]))
            else:
                self.scheduler.finish(random.choice(jobs), random.choice([0, 0, 1]))
            time.sleep(0.05)

    def pods(self):
        pods = self.space.pods()
        for pod in pods:
            uid, phase = pod["metadata"]["uid"], pod["status"]["phase"]
            assert self.ended.get(uid, phase) == phase, f"a terminal phase reverted: {pod}"
            self.ended |= {uid: phase} if phase in TERMINAL else {}
        return pods

    def settle(self):
        since = time.time()
        try:
            until(lambda: not self._problems(since), "everything to converge", 90)
        except AssertionError as error:
            error.add_note("\n".join(self._problems(since)))
            raise
        starts = Counter(key.rpartition("-")[0] for key in self.scheduler.history())
        assert [stem for stem in self.once if starts[stem] > 1] == [], "a pod ran twice"
        assert not self.agents[-1].logged("task.crashed")

    def tasks(self):
        return metric(self.agents[-1].wait_logged("health.listening")["port"], "vknode_tasks")

    def _problems(self, since):
        assert self.agents[-1].poll() is None, self.agents[-1].output
        problems = []
        for name in (f"vknode-{number}" for number in range(NODES)):
            lease = self.api.lease(name)
            renewed = lease and seconds(lease["spec"]["renewTime"]) > since
            if not (renewed and condition(self.api.node(name)).get("status") == "True"):
                problems.append(f"{name} is not Ready")
        jobs = self.scheduler.jobs()
        for pod in self.pods():
            own = [jobs.pop(j) for j in list(jobs) if jobs[j]["name"].startswith(self._stem(pod))]
            state = pod["status"].get("containerStatuses", [{}])[0].get("state", {})
            resting = state.get("waiting", {}).get("reason") == "CrashLoopBackOff"
            if pod["status"]["phase"] in TERMINAL or resting:
                correct = not own
            else:
                correct = "running" in state and len(own) == 1 and "code" not in own[0]
            if not correct or "deletionTimestamp" in pod["metadata"]:
                problems.append(
                    f"{pod['metadata']['name']} has jobs {own} and status {pod['status']}"
                )
        return problems + [f"job {job} has no pod" for job in jobs.values()]

    def _stem(self, pod):
        return pod_stem(self.owner, pod["spec"]["nodeName"], pod["metadata"]["uid"])

    def _write(self, name, text):
        (self.directory / "new").write_text(text)
        (self.directory / "new").replace(self.directory / name)

    def faults(self):
        """By name. Each is a context in which the churn goes on."""
        return {
            "API server restart": lambda: _once(self._restart_api_server),
            "etcd compaction": self._compacted,
            "stalled connections": lambda: _once(self.gateway.silence),
            "cut connections": lambda: _once(self.gateway.reset),
            "expired credentials": self._expired,
            "kill -9": self._killed,
            "a graceful restart": self._terminated,
            "SIGSTOP": self._paused,
            "a forgetful provider": lambda: _once(self._forget),
            **{f"a {m} provider": lambda m=m: self._provider_fault(m) for m in ("slow", "failing")},
            **{str(t): lambda t=t: self._gateway_fault(t) for t in (429, 500, "lost answers")},
        }

    def _restart_api_server(self):
        self.plane.stop_api_server()
        self.plane.start_api_server()
        self.api = self.space.api = Api(self.plane.kubeconfig)

    def _forget(self):
        for job in sorted(self.scheduler.jobs())[::2]:
            self.scheduler.forget(job)

    @contextmanager
    def _compacted(self):
        """The watches fall behind, and what they have missed is then thrown away."""
        self.gateway.silence()
        yield
        keys = self.plane.kubeconfig.with_name("etcd")
        tls = [f"--cacert={keys}.crt", f"--cert={keys}.crt", f"--key={keys}.key"]
        etcdctl = [
            self.plane.bin_dir / "etcdctl",
            f"--endpoints=https://127.0.0.1:{self.plane._etcd_port}",
            *tls,
        ]
        status = subprocess.check_output([*etcdctl, "endpoint", "status", "--write-out=json"])
        revision = json.loads(status)[0]["Status"]["header"]["revision"]
        subprocess.check_output([*etcdctl, "compaction", str(revision)])

    @contextmanager
    def _expired(self):
        self.gateway.token = f"token-{self.random.random()}"
        yield
        self._write("token", self.gateway.token)

    @contextmanager
    def _killed(self):
        self.agents[-1].kill()
        yield
        self._make_sure_of_an_agent()

    @contextmanager
    def _terminated(self):
        agent = self._live_agent()
        if agent:
            agent.terminate()
        yield
        if agent:
            agent.wait(30)
        self._make_sure_of_an_agent()

    @contextmanager
    def _paused(self):
        """Another agent takes over. `wake_the_paused` ends this fault."""
        agent = self._live_agent()
        if not agent:
            yield
            return
        agent.send_signal(signal.SIGSTOP)
        self._paused_agents[agent] = self._instances()
        self.start_agent()
        yield

    def wake_the_paused(self):
        """Call it when no other fault is going on. The agent must then leave, and do no harm."""
        for agent, its_own in self._paused_agents.items():
            until(lambda its_own=its_own: not its_own & self._instances(), "the handover")
            agent.send_signal(signal.SIGCONT)
            self.churn(10)
            assert agent.wait(30) == 1, agent.output
            assert "another agent took over" in agent.output
            self.settle()
        self._paused_agents.clear()

    def _instances(self):
        leases = (self.api.lease(f"vknode-{number}") for number in range(NODES))
        return {lease["metadata"]["annotations"]["vknode/instance"] for lease in leases}

    def _live_agent(self):
        """None while another fault has it stopped."""
        agent = self.agents[-1]
        if agent.poll() is not None or agent in self._ending:
            return None
        self._ending.append(agent)
        until(lambda: agent.logged("agent.starting"), "the agent to handle signals")
        return agent

    def _make_sure_of_an_agent(self):
        if self.agents[-1].poll() is not None:
            self.start_agent()

    @contextmanager
    def _provider_fault(self, mode):
        self._write("jobs/mode", mode)
        yield
        self._write("jobs/mode", "")

    @contextmanager
    def _gateway_fault(self, fault):
        self.gateway.fault = fault
        yield
        self.gateway.fault = None


@contextmanager
def _once(action):
    action()
    yield
