import base64
import http.server
import json
import ssl
import threading

import pytest

from tests.support.api import condition
from tests.support.engines import BUSYBOX, EXCEED_MEMORY
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until


@pytest.fixture
def registry(podman, tmp_path):
    """The name of an image in a registry on loopback, which wants a password."""
    directory = tmp_path / "image"
    podman("push", "--format=v2s2", "--compress", BUSYBOX, f"dir:{directory}")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.headers["Authorization"] == f"Basic {base64.b64encode(b'me:pw').decode()}"
            name = "manifest.json" if "/manifests/" in self.path else self.path.rpartition(":")[2]
            body = b"{}" if self.path == "/v2/" or not known else (directory / name).read_bytes()
            self.send_response(200 if known else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="test"')
            self.send_header("Content-Type", "application/vnd.docker.distribution.manifest.v2+json")
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(podman.registry_pem)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}/private:1"
        server.shutdown()


def login_for(image):
    return json.dumps({"auths": {image.partition("/")[0]: {"username": "me", "password": "pw"}}})


def test_pulls_follow_the_policy_use_secrets_and_back_off(docker, registry):
    space, main = docker.space, docker.sh("echo pulled", image=registry)
    docker.run(main | {"imagePullPolicy": "Never"}, name="never")
    docker.run(main | {"imagePullPolicy": "Always"}, name="anonymous")
    space.wait_reason("ErrImageNeverPull", "never")
    assert registry in waiting(space.wait_reason("ImagePullBackOff", "anonymous"))["message"]
    space.create("secrets", "pull", stringData={".dockerconfigjson": login_for(registry)})
    assert docker.output(main, imagePullSecrets=[{"name": "pull"}]) == "pulled\n"
    assert "running" not in status_of(space.pod("anonymous"))["state"]


@pytest.mark.parametrize("engine", ["podman"], indirect=True)
def test_a_cached_private_image_needs_credentials_too(docker, engine, registry):
    space, main = docker.space, docker.sh("echo pulled", image=registry)
    space.create("secrets", "pull", stringData={".dockerconfigjson": login_for(registry)})
    with_secret = {"imagePullSecrets": [{"name": "pull"}]}
    docker.output(main, **with_secret)
    docker.agent.kill()
    docker.start()
    image_id = engine("image", "inspect", "--format={{.Id}}", registry).strip()
    docker.run(main, name="anonymous")
    docker.run(main | {"image": image_id[:12], "imagePullPolicy": "Never"}, name="by-id")
    never = main | {"imagePullPolicy": "Never"}
    docker.run(never, name="entitled", restartPolicy="Never", **with_secret)
    space.wait_phase("Succeeded", "entitled")
    space.wait_reason("ErrImageNeverPull", "by-id")
    space.wait_reason("ImagePullBackOff", "anonymous")


def test_the_hosts_login_is_used_only_if_the_config_allows_it(docker, registry):
    (docker.directory / "config.json").write_text(login_for(registry))
    variables = {"DOCKER_CONFIG": str(docker.directory)}
    docker.start(variables=variables)
    docker.run(docker.idler(image=registry))
    docker.space.wait_reason("ImagePullBackOff")
    docker.agent.kill()
    docker.start(variables=variables, useHostCredentials=True)
    docker.space.wait_ready()


def test_limits_and_capabilities_hold(docker):
    def limited(script, name, **limits):
        return docker.sh(script, name, resources={"limits": limits})

    docker.run(
        limited(EXCEED_MEMORY, "greedy", memory="20Mi"),
        limited(
            "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us", "cpu", cpu="250m"
        ),
        docker.sh(
            "grep CapEff /proc/1/status", securityContext={"capabilities": {"drop": ["ALL"]}}
        ),
        restartPolicy="Never",
    )
    assert terminated(docker.space.wait_phase("Failed"), "greedy")["reason"] == "OOMKilled"
    assert "25000" in docker.logs("-c", "cpu").split()
    assert docker.logs("-c", "main").split() == ["CapEff:", "0" * 16]


def test_an_allowed_capability_is_added_and_a_gpu_is_refused(docker):
    docker.start(allowedCapabilities="NET_BIND_SERVICE")
    docker.run(docker.idler(resources={"limits": {"nvidia.com/gpu": 1}}), name="gpu")
    pod = docker.space.wait(lambda pod: waiting(pod).get("message"), "a refusal", "gpu")
    assert "nvidia.com/gpu" in waiting(pod)["message"]
    only = {"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}
    shown = docker.output(docker.sh("grep CapEff /proc/1/status", securityContext=only))
    assert int(shown.split()[1], 16) == 1 << 10


def test_a_pods_containers_share_a_network_of_their_own(docker):
    docker.start(network="none")
    for name in ("p", "q"):
        look = "readlink /proc/self/ns/net"
        docker.run(docker.idler(look, "a"), docker.idler(look, "b"), name=name)
        docker.space.wait_ready(name)
    seen = [
        until(lambda c=c, p=p: docker.logs("-c", c, pod=p), "a line") for p in "pq" for c in "ab"
    ]
    assert seen[0] == seen[1] != seen[2] == seen[3]


def test_other_containers_are_left_alone(docker, engine):
    docker.run(docker.idler())
    docker.space.wait_ready()
    ours = engine("ps", "--format={{.Names}}", f"--filter=label=vknode/node={docker.space.name}")
    lookalike = f"{ours[:15]}{'0' * 16}-0-0-0"
    engine("run", "--detach", f"--name={lookalike}", BUSYBOX)
    docker.agent.kill()
    docker.space.delete(grace=0)
    docker.start()
    until(lambda: not docker.containers(), "the sweep")
    assert engine("inspect", "--format={{.State.Running}}", lookalike) == "true\n"


def test_an_engine_that_is_down_makes_the_node_not_ready(docker):
    docker.start({"ping_failure_threshold": 1}, host="unix:///nonexistent")
    cause = docker.agent.wait_logged("provider.ping_failed")["error"]
    assert "cannot reach the engine at unix:///nonexistent" in cause
    docker.space.api.wait_ready(docker.space.name, "False")


def test_containers_whose_sandbox_dies_are_restarted_in_a_new_one(docker, engine):
    docker.run(docker.idler(), initContainers=[docker.sh("true", "init")])
    note = condition(docker.space.wait_ready(), "vknode/Run")
    engine("kill", json.loads(note["message"])["key"])
    pod = docker.space.wait(
        lambda pod: status_of(pod)["restartCount"] and status_of(pod)["ready"], "a restart"
    )
    assert status_of(pod, "init")["restartCount"] == 1


def test_on_a_bridge_a_pod_has_an_address_a_host_port_and_its_aliases(bridged):
    bridged.start(network="bridge", allowHostNamespaces=True)
    ports = [{"containerPort": 80, "hostPort": 8080, "hostIP": "127.0.0.1"}]
    up = {"exec": {"command": ["wget", "-O-", "http://127.0.0.1"]}, "periodSeconds": 1}
    serve = "hostname > index.html; httpd -f &"
    bridged.run(bridged.idler(serve, ports=ports, readinessProbe=up), name="web")
    address = bridged.space.wait_ready("web")["status"]["podIP"]
    aliases = [{"ip": address, "hostnames": ["site"]}]
    assert bridged.output(bridged.sh("wget -qO- http://site"), hostAliases=aliases) == "web\n"
    from_host = ("run", "--rm", "--network=host", BUSYBOX, "wget", "-qO-", "http://127.0.0.1:8080")
    assert bridged.engine(*from_host) == "web\n"


def test_the_node_has_a_disk_and_an_image_that_is_there_counts_as_pulled(docker):
    docker.run(docker.idler(image="Not/A/Name"), name="invalid")
    docker.output(docker.sh("true"), imagePullSecrets=[{"name": "absent"}])
    until(lambda: docker.space.events("FailedToRetrieveImagePullSecret"), "the Warning")
    assert "present" in until(lambda: docker.space.events("Pulled"), "the Event")[0]["message"]
    docker.space.wait_reason("InvalidImageName", "invalid")
    assert "ephemeral-storage" in docker.space.api.node(docker.space.name)["status"]["allocatable"]
