"""Which network a Slurm pod gets, and how pods on the host's find each other.

`test_services.py` has what needs a real kubelet.
"""

import re

from tests.support.agents import http_get
from tests.support.space import NEVER, terminated, waiting
from tests.support.waiting import until

OWN_NETWORK = {"annotations": {"slurm.vknode/network": " Pod "}}
WITHOUT_PASTA = 'echo "pasta is broken here" >&2; exit 1'
MEET = """
echo "from $JOB_COMPLETION_INDEX" > /tmp/index.html
httpd -h /tmp -p 8080
other=ranks-$((1 - JOB_COMPLETION_INDEX)).ranks
for attempt in $(seq 120); do wget -qO- http://$other:8080 && break; sleep 0.5; done
trap exit TERM
sleep 600 & wait
"""
SAVES_OVER_THE_NETWORK = """
echo saved > /tmp/index.html
trap 'stopping=1' TERM
echo begun
until [ "$stopping" ]; do sleep 0.2 & wait; done
sleep 1 & wait
httpd -h /tmp -p 8080
wget -qO- http://localhost:8080
nc -w 3 login 22 </dev/null | cut -c 1-3
"""


def test_the_pods_of_an_indexed_job_meet_by_a_headless_services_names(remote):
    remote.start()
    space = remote.space
    space.create("services", "ranks", spec={"clusterIP": "None", "selector": {"app": "ranks"}})
    most_of_a_node = {"requests": {"cpu": "3"}}
    pod = {"containers": [remote.sh(MEET, resources=most_of_a_node)], "subdomain": "ranks"}
    space.workload(
        "jobs", "ranks", pod | NEVER, completionMode="Indexed", completions=2, parallelism=2
    )
    until(lambda: len(space.pods()) == 2, "both pods")
    names = sorted(pod["metadata"]["name"] for pod in space.pods())
    for rank, name in enumerate(names):
        space.wait_ready(name, timeout=60)
        until(lambda n=name, r=rank: f"from {1 - r}" in remote.logs(pod=n), "the other's page", 60)
    assert {remote.compute_node(name).name for name in names} == {"c1", "c2"}


def test_a_pod_that_asks_gets_its_own_ports_and_keeps_its_network_while_slurm_ends_it(remote):
    remote.run(remote.sh(SAVES_OVER_THE_NETWORK), metadata=OWN_NETWORK, **NEVER)
    pod = remote.space.wait_ready(timeout=60)
    assert "podIP" not in pod["status"]
    serve = "httpd -h /tmp -p 127.0.0.1:8081 >/dev/null 2>&1"
    remote.kubectl("exec", "p", "--", "sh", "-c", serve, check=True)
    assert http_get(remote.forward(8081), "/")[0] == 200
    host = remote.compute_node()
    assert ":8081" not in host("ss", "--listening", "--tcp", "--numeric")

    remote.wait_shielded()
    remote.slurm("scancel", remote.job())
    remote.space.wait(terminated, "the end", timeout=60)
    assert remote.logs().split() == ["begun", "saved", "SSH"]
    until(lambda: not host.processes("pasta", "passt", "pasta.avx2", "python3"), "its network")


def test_at_a_site_that_lacks_it_a_pod_waits_with_the_reason_and_doctor_names_it(remote):
    setup = remote.wrap("pasta", WITHOUT_PASTA)
    remote.start(setup=setup)
    remote.run(remote.idler(), metadata=OWN_NETWORK)
    pod = remote.space.wait_reason("NoPodNetwork")
    assert "pasta is broken here" in waiting(pod)["message"]
    assert not remote.slurm.jobs()

    remote.agent.kill()
    done = remote.doctor(setup=setup, network="pod")
    assert re.search("FAIL +network.*on login.*pasta is broken here", done.stdout), done.stdout
    assert done.returncode == 1
