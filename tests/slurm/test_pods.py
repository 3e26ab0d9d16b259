"""What a pod gets in its job, and what its user sees."""

import base64
import json
import socket
import stat

import psutil
import pytest

from tests.support.api import condition
from tests.support.kubelet import samples
from tests.support.space import status_of, terminated, waiting
from tests.support.waiting import until
from vknode.dev.control_plane.ports import reserve_port

NEVER = {"restartPolicy": "Never"}
RUNTIMES = pytest.mark.parametrize("runtime", ["apptainer", "none"])


def mount(name, **fields):
    return {"name": name, "mountPath": f"/{name}", **fields}


@RUNTIMES
def test_a_pod_has_init_containers_sidecars_restarts_probes_and_hooks(remote, runtime):
    remote.start(runtime=runtime)
    scratch = {"volumeMounts": [mount("v")]}
    main = remote.idler(
        "echo run >> /v/log; [ -e /v/again ] || { touch /v/again; exit 3; }; cat /v/log;"
        " trap 'exit 0' TERM",
        readinessProbe={"exec": {"command": ["test", "-e", "/v/hooked"]}, "periodSeconds": 1},
        lifecycle={"preStop": {"exec": {"command": ["sh", "-c", "echo bye >> /v/log"]}}},
        **scratch,
    )
    hook = {"postStart": {"exec": {"command": ["touch", "/v/hooked"]}}}
    side = remote.sh(
        "trap 'tail -1 /v/log; exit' TERM; sleep 600 & wait",
        "side",
        restartPolicy="Always",
        lifecycle=hook,
        **scratch,
    )
    inits = [remote.sh("echo init > /v/log", "init", **scratch), side]
    keep = {"finalizers": ["example.com/keep"]}
    remote.run(main, initContainers=inits, volumes=[{"name": "v", "emptyDir": {}}], metadata=keep)
    status = status_of(
        remote.space.wait(lambda pod: status_of(pod).get("restartCount"), "a restart")
    )
    assert status["lastState"]["terminated"]["exitCode"] == 3
    remote.space.wait_ready()
    assert remote.logs("-cmain") == "init\nrun\nrun\n"
    assert remote.logs("-cmain", "--previous") == ""
    follower = remote.begin("logs", "p", "-cside", "--follow")
    remote.kubectl("exec", "p", "-cmain", "--", "true", check=True)
    remote.space.delete()
    assert follower.communicate(timeout=60)[0] == b"bye\n"
    assert terminated(remote.space.wait_phase("Succeeded"))["exitCode"] == 0
    remote.space.api.patch(remote.space.path("pods", "p"), {"metadata": {"finalizers": None}})


@RUNTIMES
def test_logs_exec_port_forward_and_usage(remote, runtime, kubelet):
    remote.start(runtime=runtime)
    port = reserve_port()
    serve = f"cd /tmp; echo served > page-{port}; busybox httpd -p {port}"
    probe = {"httpGet": {"port": port, "path": f"/page-{port}"}, "periodSeconds": 1}
    remote.run(remote.idler(f"{serve}; echo up", readinessProbe=probe))
    remote.space.wait_ready()
    assert remote.logs() == "up\n"

    data = bytes(range(256)) * 4096
    script = f"cat; cat /tmp/page-{port} >&2; rm /tmp/page-{port}.none 2>&-; exit 7"
    done = remote.kubectl("exec", "-i", "p", "--", "sh", "-c", script, input=data)
    assert (done.returncode, done.stdout == data) == (7, True)
    assert done.stderr.startswith(b"served\n")

    with socket.create_connection(("127.0.0.1", remote.forward(port)), 30) as connection:
        connection.sendall(f"GET /page-{port} HTTP/1.0\r\n\r\n".encode())
        assert connection.makefile("rb").read().endswith(b"served\n")

    def memory():
        found = samples(kubelet(remote.port).get("/metrics/resource")[1])
        return found.get(("container_memory_working_set_bytes", "main"))

    assert until(memory, "its usage").value > 0
    remote.kubectl("exec", "p", "--", "rm", f"/tmp/page-{port}", check=True)


def test_resources_become_the_jobs_request(remote):
    def needing(name, cpu, memory, **fields):
        limits = {"memory": memory} | fields.pop("limits", {})
        resources = {"requests": {"cpu": cpu}, "limits": limits}
        script = "echo $CUDA_VISIBLE_DEVICES $SLURM_JOB_ID"
        return remote.sh(script, name, resources=resources, **fields)

    remote.start(runtime="none", timeLimit="1:00:00", presets={"fast": {"partition": "urgent"}})
    capacity = remote.space.api.wait_ready(remote.space.name)["status"]["capacity"]
    assert [capacity[name] for name in ("cpu", "memory", "nvidia.com/gpu")] == ["8", "8000Mi", "2"]
    # The main container starts only once the sidecar has been seen running, so that must not exit.
    side = remote.idler(name="side", restartPolicy="Always")
    side["resources"] = {"requests": {"cpu": "600m"}, "limits": {"memory": "100Mi"}}
    output = remote.output(
        needing("main", "1500m", "200Mi", limits={"nvidia.com/gpu": "1"}),
        initContainers=[needing("init", "1", "1Gi"), side],
        activeDeadlineSeconds=601,
        metadata={"annotations": {"slurm.vknode/preset": "fast"}},
    )
    job = remote.shown()
    assert output.endswith(f"0 {job['JobId']}\n")
    asked = [job[key] for key in ("NumCPUs", "TresPerNode", "TimeLimit")]
    assert asked == ["3", "gres/gpu:1", "00:11:00"]
    # The init container's 1Gi is the peak. The rest is for vknode's own processes.
    assert 1024 < int(job["MinMemoryNode"].removesuffix("M")) < 1024 + 300
    assert (job["Partition"], job["Requeue"]) == ("urgent", "0")


def test_capacity_follows_the_partition(remote):
    def cpus():
        return remote.capacity().get("cpu")

    remote.start()
    until(lambda: cpus() == "8", "the node's CPUs")
    remote.slurm("scontrol", "update", "NodeName=c1", "State=DRAIN", "Reason=test")
    try:
        until(lambda: cpus() == "4", "the drained node to be left out")
    finally:
        remote.slurm("scontrol", "update", "NodeName=c1", "State=RESUME")
    until(lambda: cpus() == "8", "its return")


def test_describe_shows_the_job_and_why_it_waits(remote):
    remote.start(allowedOptions="begin")
    later = {"annotations": {"slurm-job.vk.io/flags": "--begin now+1hour"}}
    remote.run(remote.sh("true"), metadata=later, **NEVER)
    message = f"Slurm job {remote.job()} is pending: BeginTime"
    remote.space.wait(lambda pod: waiting(pod).get("message") == message, "Slurm's reason")
    assert message in " ".join(remote.kubectl("describe", "pod", "p").stdout.decode().split())
    remote.space.delete()
    remote.space.wait_gone()
    assert remote.slurm.jobs() == []


@RUNTIMES
def test_a_pods_text_stays_text_and_the_agents_variables_stay_out(remote, runtime):
    nasty = f"a'b\"c $HOME `touch {remote.directory}/ran`;\n#SBATCH --partition=none\n\\"
    remote.start(runtime=runtime)
    script = 'printf "%s|" "$0" "$V" "$AGENTS_OWN" "$IP"; ls /v*,*'
    address = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    main = remote.sh(
        script,
        args=[nasty],
        env=[{"name": "V", "value": nasty}, address],
        volumeMounts=[{"name": "v", "mountPath": '/v"a,ro b'}],
    )
    files = {
        "downwardAPI": {"items": [{"path": "$(n)", "fieldRef": {"fieldPath": "metadata.name"}}]}
    }
    output = remote.output(main, volumes=[{"name": "v", **files}])
    assert output == f"{nasty}|{nasty}||{remote.space.pod()['status']['podIP']}|$(n)\n"
    assert not (remote.directory / "ran").exists()


def test_secrets_are_private_kept_fresh_and_go_with_the_job(remote):
    def holders(text):
        files = (path for path in remote.job_files("**/*") if path.is_file())
        forms = (text.encode(), base64.b64encode(text.encode()))
        return [path for path in files if any(form in path.read_bytes() for form in forms)]

    remote.space.create("secrets", "s", stringData={"KEY": "hunter2", "file": "old-secret"})
    script = "test -s /var/run/secrets/*/*/token && until grep -q new /s/file; do sleep 0.2; done"
    main = remote.sh(script, envFrom=[{"secretRef": {"name": "s"}}], volumeMounts=[mount("s")])
    remote.run(main, volumes=[{"name": "s", "secret": {"secretName": "s"}}], **NEVER)
    remote.space.wait_ready()
    (directory,) = remote.job_files()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert holders("hunter2")
    lines = (" ".join(found.info["cmdline"] or ()) for found in psutil.process_iter(["cmdline"]))
    assert [line for line in lines if "hunter2" in line] == []
    remote.space.api.patch(
        remote.space.path("secrets", "s"), {"stringData": {"file": "new-secret"}}
    )
    remote.space.wait_phase("Succeeded")
    assert holders("hunter2") + holders("new-secret") == []


def test_fifty_pods_share_one_conversion_of_a_private_image(remote):
    calls = remote.directory / "calls"
    counting = remote.wrap("apptainer", f'echo "$*" >> {calls}; exec "$REAL" "$@"')
    remote.start(setup=counting, options={"hold": None})
    login = {"auths": {remote.private_registry: {"username": "reader", "password": "secret"}}}
    kind, data = "kubernetes.io/dockerconfigjson", {".dockerconfigjson": json.dumps(login)}
    remote.space.create("secrets", "pull", type=kind, stringData=data)
    app = {"name": "main", "image": f"{remote.private_registry}/app:1"}
    for number in range(50):
        remote.run(app, name=f"p{number}", imagePullSecrets=[{"name": "pull"}], **NEVER)
    until(lambda: len(remote.slurm.jobs()) == 50, "fifty jobs", 90)
    assert calls.read_text().count(" pull ") == 1
    remote.slurm("scontrol", "release", remote.job("p0"))
    remote.space.wait_phase("Succeeded", "p0")
    assert remote.logs(pod="p0") == "entry default\n"

    remote.run(app, name="stranger", **NEVER)
    assert (
        "unauthorized" in waiting(remote.space.wait_reason("ErrImagePull", "stranger"))["message"]
    )


def test_an_image_root_needs_the_guard_of_host_paths(remote):
    remote.use_new_work_dir()
    remote.output(remote.sh("true"))
    (image,) = remote.work.glob("images/*/*.sif")
    root = {"annotations": {"slurm-job.vk.io/image-root": str(image.parent)}}
    remote.run(remote.sh("true", image=image.name), name="local", metadata=root, **NEVER)
    assert "allowHostPath" in waiting(remote.space.wait_reason("Refused", "local"))["message"]
    remote.agent.kill()
    remote.start(allowHostPath=True)
    remote.space.wait_phase("Succeeded", "local")


def test_a_mount_that_must_be_recursively_read_only_is_refused(remote):
    mounts = [mount("v", readOnly=True, recursiveReadOnly="Enabled")]
    remote.run(remote.sh("true", volumeMounts=mounts), volumes=[{"name": "v"}])
    remote.space.wait(lambda pod: "recursiveReadOnly" in waiting(pod).get("message", ""), "why")
    assert remote.slurm.jobs() == []


def test_a_missing_command_is_a_start_error(remote):
    remote.run({"name": "main", "image": remote.image, "command": ["absent"]}, **NEVER)
    pod = remote.space.wait_phase("Failed")
    assert (terminated(pod)["reason"], terminated(pod)["exitCode"]) == ("StartError", 128)
    assert not condition(pod, "DisruptionTarget")
