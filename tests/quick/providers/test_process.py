import json
import os
import subprocess

import psutil

from tests.support.space import container, status_of, terminated, waiting


def test_without_bubblewrap_only_pods_with_no_volume_run(process):
    process.start(bubblewrap="/nonexistent")
    mounts = [{"name": "v", "mountPath": "/v"}]
    process.run(process.idler(volumeMounts=mounts), name="v", volumes=[{"name": "v"}])
    process.run(container(), name="bare")
    process.run(container(command=["/nonexistent"]), name="typo", restartPolicy="Never")
    assert process.output(process.sh("touch here; ls")) == "here\n"
    space = process.space
    assert "bubblewrap" in waiting(space.wait_reason("Refused", "v"))["message"]
    assert "no command" in waiting(space.wait_reason("Refused", "bare"))["message"]
    assert terminated(space.wait_phase("Failed", "typo"))["reason"] == "StartError"
    assert space.api.node(space.name)["status"]["capacity"]["cpu"] == str(os.cpu_count())


def test_logs_are_rotated(process):
    process.start(logSize="100KiB", logFiles=2)
    lines = process.output(process.sh("seq 300000")).split()[1:]
    assert 10_000 < len(lines) < 60_000
    assert lines == [str(n) for n in range(300_001 - len(lines), 300_001)]


def test_a_changed_image_restarts_the_container(process):
    process.run(process.idler())
    process.space.wait_ready()
    process.kubectl("set", "image", "pod/p", "main=other", check=True)
    pod = process.space.wait(lambda pod: status_of(pod)["restartCount"] == 1, "a restart")
    assert status_of(pod)["image"] == "other"


def test_a_killed_shim_takes_its_processes_along_but_never_a_reused_pid(process):
    for name in ("p", "reused"):
        process.run(process.idler(), name=name, restartPolicy="Never")
    directories = [
        status_of(process.space.wait_ready(name))["containerID"].split("//")[1]
        for name in ("p", "reused")
    ]
    files = [process.state / "processes" / key / "status.json" for key in directories]
    records = [json.loads(file.read_text()) for file in files]
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as unrelated:
        try:
            earlier = {"pid": unrelated.pid, "spawned_at": records[1]["spawned_at"] - 2}
            files[1].write_text(json.dumps(records[1] | earlier))
            for record in records:
                psutil.Process(record["shim"]).kill()
            for name in ("p", "reused"):
                end = terminated(process.space.wait_phase("Failed", name))
                assert end["reason"] == "ContainerStatusUnknown"
            assert unrelated.poll() is None
        finally:
            unrelated.kill()


def test_a_state_directory_refuses_a_second_agent_and_another_node(process, spawn_agent):
    first = process.start()
    first.wait_logged("node.ready")
    settings = {"provider": "process", "state_dir": process.state, "node_name": "other"}
    second = spawn_agent(**settings)
    assert (second.wait(30), "another agent is using it" in second.output) == (1, True)
    first.kill()
    third = spawn_agent(**settings)
    assert (third.wait(30), "belongs to another node" in third.output) == (1, True)


def test_an_exec_sees_the_same_temporary_directory_even_if_a_volume_is_mounted_in_it(process):
    (shared := process.directory / "like-tmp").mkdir()
    shared.chmod(0o1777)
    mounts = [{"name": "v", "mountPath": f"{shared}/v"}]
    probe = {"exec": {"command": ["cat", f"{shared}/up"]}, "periodSeconds": 1, "timeoutSeconds": 5}
    main = process.idler(f"touch {shared}/up", volumeMounts=mounts, readinessProbe=probe)
    process.run(main, volumes=[{"name": "v"}])
    process.space.wait_ready()


def test_a_debugger_with_no_command_gets_a_shell(process):
    process.run(process.idler())
    process.space.wait_ready()
    done = process.kubectl("debug", "-i", "p", "--image=busybox", input=b"echo $((6 * 7)); exit\n")
    assert b"42\n" in done.stdout, done.stderr


def test_supplemental_groups_are_given_or_refused(process, is_root):
    spec = {"securityContext": {"supplementalGroups": [4321], "supplementalGroupsPolicy": "Strict"}}
    if is_root:
        assert process.output(process.sh("id -G"), **spec).split() == ["0", "4321"]
    else:
        process.run(process.idler(), **spec)
        assert "root agent" in waiting(process.space.wait_reason("Refused"))["message"]
