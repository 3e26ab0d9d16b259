"""Slurm pods with `network: pod`, in a cluster with a real kubelet, kube-proxy and CoreDNS.

The cluster has no route to the site, so all of this goes over the agent's SSH connection.
"""

import base64
import os
import shlex

import pytest

from tests.kubelet.lab import images, layout
from tests.kubelet.lab.standing import standing_cluster
from tests.support.api import Api
from tests.support.docs import blocks
from tests.support.engines import required, run
from tests.support.host import checked_host
from tests.support.site import system
from tests.support.space import Space, status_of
from tests.support.tools import tool_dir
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("real kubelet")

PORT = 8080
IN_THE_CLUSTER = {"node_ip": layout.NODE_IP}
ON_THE_KUBELET = {"nodeName": layout.NODE, "terminationGracePeriodSeconds": 0}
COMPUTE = """
import os
from distributed import Client
with Client("localhost:8786") as client:
    print(client.submit(lambda: (sum(range(1000)), os.environ["SLURM_JOB_ID"])).result(60))
"""
WEBHOOK = """
import http.server, json, ssl
class Refusing(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        verdict = {"allowed": False, "status": {"message": "the job says no"}}
        review["response"] = verdict | {"uid": review.pop("request")["uid"]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review).encode())
server = http.server.HTTPServer(("", 8080), Refusing)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("pair.pem")
server.socket = tls.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"
AS_ANOTHER_USER = """
import socket, sys
directory, *addresses = sys.argv[1:]
def attempt(family, address):
    with socket.socket(family) as peer:
        peer.settimeout(3)
        print("reached" if peer.connect_ex(address) == 0 else "nothing")
attempt(socket.AF_UNIX, f"{directory}/gateway")
for address in addresses:
    attempt(socket.AF_INET, (address, 8080))
"""


@pytest.fixture(scope="module")
def dask():
    return tool_dir("distributed").parent


@pytest.fixture(scope="module")
def control_plane(site, site_registries, dask, tmp_path_factory):
    """All else is fetched first, since nothing can be downloaded from the lab's network."""
    tool_dir("passt")
    with standing_cluster(tmp_path_factory.mktemp("lab")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def api(control_plane):
    return Api(control_plane.kubeconfig)


@pytest.fixture
def node_kubeconfig(control_plane):
    return control_plane.kubeconfig


@pytest.fixture
def node(remote):
    remote.configure(network="pod", allowHostPath=True, options={"nodelist": "c1"})
    remote.start(IN_THE_CLUSTER)
    return remote


@pytest.fixture
def process_node(request, control_plane, monkeypatch):
    monkeypatch.setenv("PATH", str(tool_dir("passt")), prepend=os.pathsep)
    yield from checked_host(request, network="pod")


def serving(text, image):
    script = f"echo {text} > /tmp/index.html; busybox httpd -h /tmp -p {PORT}; trap exit TERM"
    return {
        "name": "main",
        "image": image,
        "command": ["sh", "-c", f"{script}; sleep 600 & wait"],
        "readinessProbe": {"httpGet": {"port": PORT}, "periodSeconds": 1},
    }


def run_behind_service(space, name, container, port=PORT, **spec):
    """Returns the ClusterIP of a new Service, which has the name of its new pod."""
    labels = {"app": name}
    service = space.create("services", name, spec={"selector": labels, "ports": [{"port": port}]})
    space.run(name, {"labels": labels}, containers=[container], **spec)
    return service["spec"]["clusterIP"]


def fetch(node, host, pod):
    """Returns the page that a pod gets, or None."""
    command = ["timeout", "5", "busybox", "wget", "-qO-", f"http://{host}:{PORT}"]
    done = node.kubectl("exec", pod, "--", *command)
    return done.stdout.decode().strip() if done.returncode == 0 else None


def wait_for_page(node, host, pod, text):
    until(lambda: fetch(node, host, pod) == text, f"{pod} to get the page of {host}", 60)


def endpoints(space):
    query = "?labelSelector=endpointslice.kubernetes.io/managed-by%3Dvknode"
    path = f"/apis/discovery.k8s.io/v1/namespaces/{space.name}/endpointslices{query}"
    return [endpoint for found in space.api.get(path)["items"] for endpoint in found["endpoints"]]


def test_services_reach_two_pods_on_one_port_and_again_after_the_agent_is_killed(node):
    space = node.space
    for name in ("one", "two"):
        run_behind_service(space, name, serving(name, node.image))
    space.run("client", containers=[serving("unused", images.BUSYBOX)], **ON_THE_KUBELET)
    for name in ("one", "two", "client"):
        space.wait_ready(name, timeout=90)
    for name in ("one", "two"):
        wait_for_page(node, name, "client", name)
    assert node.compute_node("one") is node.compute_node("two")
    assert fetch(node, "localhost", "two") == "two"
    wait_for_page(node, "two", "one", "two")
    jobs = node.slurm.jobs()

    node.agent.kill()
    assert fetch(node, "one", "client") is None
    node.start(IN_THE_CLUSTER)
    for name in ("one", "two"):
        wait_for_page(node, name, "client", name)
        assert status_of(space.pod(name))["restartCount"] == 0
    assert node.slurm.jobs() == jobs

    node.kubectl("exec", "one", "--", "rm", "/tmp/index.html", check=True)
    until(lambda: sum(found["conditions"]["ready"] for found in endpoints(space)) == 1, "unready")
    space.delete("one")
    until(lambda: len(endpoints(space)) == 1, "the deleted pod's endpoint to go")
    assert fetch(node, "two", "client") == "two"


def test_the_readmes_pod_is_reached_through_its_service(node):
    space = node.space
    _, script = blocks("README.md", "A Slurm job behind a Service", "sh")
    server = shlex.join(serving("web", node.image)["command"])
    script = script.replace("python:3", node.image).replace('"slurm"', f'"{space.name}"')
    script = script.replace(f"python -m http.server {PORT}", server)
    for line in script.splitlines():
        node.kubectl(*shlex.split(line)[1:], check=True)
    space.run("client", containers=[serving("unused", images.BUSYBOX)], **ON_THE_KUBELET)
    for name in ("web", "client"):
        space.wait_ready(name, timeout=90)
    wait_for_page(node, "web", "client", "web")


def test_a_pod_reaches_only_its_own_namespace_and_another_user_reaches_nothing(node, api):
    space = node.space
    other = Space(api, f"{space.name}-other")
    foreign = run_behind_service(other, "web", serving("foreign", images.BUSYBOX), **ON_THE_KUBELET)
    run_behind_service(space, "p", serving("private", node.image))
    space.wait_ready(timeout=90)
    own = run_behind_service(space, "later", serving("later", images.BUSYBOX), **ON_THE_KUBELET)
    space.wait_ready("later")
    wait_for_page(node, f"web.{other.name}", "later", "foreign")

    for host in ("later", f"later.{space.name}.svc.cluster.local", own):
        wait_for_page(node, host, "p", "later")
    assert fetch(node, f"web.{other.name}", "p") is None
    assert fetch(node, foreign, "p") is None
    plain_http = "echo 'GET / HTTP/1.0\r\n\r\n' | nc kubernetes.default 443"
    answer = node.kubectl("exec", "p", "--", "sh", "-c", plain_http).stdout
    assert b"HTTP request to an HTTPS server" in answer

    host = node.compute_node()
    (directory,) = node.job_files()
    assert (directory / "gateway").is_socket()
    listening = host("ss", "--no-header", "--listening", "--tcp", "--udp", "--processes")
    assert [line for line in listening.splitlines() if "slurmd" not in line] == []
    link = host.local / "job"  # a socket's path must be short
    link.symlink_to(directory)
    attempts = [system.PYTHON, "-c", AS_ANOTHER_USER, "/local/job", "127.0.0.1", host.name, own]
    assert host.as_other_user(*attempts).split() == 4 * ["nothing"]
    assert host.as_user(system.UID, *attempts).split()[0] == "reached"
    link.unlink()
    other.clear()


def test_the_api_server_calls_a_webhook_in_a_job(remote, api):
    space = remote.space
    host_name = f"hook.{space.name}.svc"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=hook", "-keyout", "-"]
    pair = run(
        required("openssl", "openssl"), *request, "-addext", f"subjectAltName=DNS:{host_name}"
    )
    (remote.directory / "pair.pem").write_text(pair)
    remote.start(IN_THE_CLUSTER, network="pod", runtime="none")
    hook = remote.sh(f'cd {remote.directory} && exec python3 -c "$0"')
    hook["command"].append(WEBHOOK)
    run_behind_service(space, "hook", hook, terminationGracePeriodSeconds=1)
    certificate = pair[pair.index("-----BEGIN CERTIFICATE") :]
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    webhook = {
        "name": "job.example.com",
        "clientConfig": {
            "service": {"namespace": space.name, "name": "hook", "port": PORT},
            "caBundle": base64.b64encode(certificate.encode()).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
        "rules": [rule | {"resources": ["secrets"]}],
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    api.create(WEBHOOKS, {"metadata": {"name": space.name}, "webhooks": [webhook]})
    attempt = ["create", "secret", "generic", "s", "--dry-run=server"]
    until(lambda: b"the job says no" in remote.kubectl(*attempt).stderr, "the refusal", 60)


def test_a_pod_of_the_process_provider_is_reached_and_reaches_in_the_same_way(process_node):
    space = process_node.space
    process_node.start(IN_THE_CLUSTER)
    run_behind_service(space, "ours", serving("ours", process_node.image))
    run_behind_service(space, "theirs", serving("theirs", images.BUSYBOX), **ON_THE_KUBELET)
    for name in ("ours", "theirs"):
        space.wait_ready(name, timeout=90)
    wait_for_page(process_node, "ours", "theirs", "ours")
    wait_for_page(process_node, "theirs", "ours", "theirs")


def test_a_dask_worker_in_a_job_joins_a_scheduler_in_the_cluster(node, dask):
    def running(module, *arguments, image, prefix):
        """The busybox image has no C library, so it borrows its host's."""
        paths = {"dask": prefix, "lib": "/lib/x86_64-linux-gnu", "loader": "/lib64"}
        mounts = paths | {"dask": "/dask"}
        container = {
            "name": "main",
            "image": image,
            "command": ["/dask/bin/python", "-B", "-m", module, "--no-dashboard", *arguments],
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
        }
        volumes = [{"name": name, "hostPath": {"path": path}} for name, path in paths.items()]
        return container, volumes

    space = node.space
    scheduler, volumes = running(
        "distributed.cli.dask_scheduler", image=images.BUSYBOX, prefix=str(dask)
    )
    run_behind_service(space, "scheduler", scheduler, 8786, volumes=volumes, **ON_THE_KUBELET)
    worker, volumes = running(
        "distributed.cli.dask_worker",
        *("scheduler:8786", "--no-nanny", "--nthreads=1"),
        *("--listen-address=tcp://0.0.0.0:9000", "--contact-address=tcp://worker:9000"),
        image=node.image,
        prefix=f"/opt/tools/{dask.name}",
    )
    run_behind_service(space, "worker", worker, 9000, volumes=volumes)
    for name in ("scheduler", "worker"):
        space.wait_ready(name, timeout=90)
    until(lambda: "Registered to" in node.logs(pod="worker"), "the worker to join", 90)

    command = ["exec", "scheduler", "--", "/dask/bin/python", "-B", "-c", COMPUTE]
    done = node.kubectl(*command)
    assert done.stdout.decode() == f"(499500, '{node.job('worker')}')\n", done.stderr
