"""The work directory through months of use, and through an upgrade."""

import os
import socket
import time

from tests.kubelet.lab.images import single_use
from tests.support.releases import SECOND, code_of
from tests.support.space import terminated
from tests.support.waiting import until

NEVER = {"restartPolicy": "Never"}
HELD = {"metadata": {"annotations": {"slurm.vknode/hold": ""}}, **NEVER}
DAY = 24 * 3600
SLOW_PULL = 35
"""This many seconds are more than the agent waits for a pull before it looks again."""


def age(directory, days):
    then = time.time() - days * DAY
    for path in (*directory.rglob("*"), directory):
        os.utime(path, (then, then))


def age_images_and_runners(remote):
    for directory in (*remote.work.glob("images/*"), *remote.work.glob("runners/*")):
        age(directory, 31)


def add_runner(remote, name, days):
    directory = remote.work / "runners" / name
    remote.slurm.as_user("mkdir", directory)
    remote.slurm.as_user("touch", directory / "__main__.py")
    age(directory, days)
    return directory


def test_a_slow_first_pull_gives_only_normal_events(remote):
    slowly = f'case " $* " in *" pull "*) sleep {SLOW_PULL};; esac; exec "$REAL" "$@"'
    remote.start(setup=remote.wrap("apptainer", slowly))
    image = single_use(remote.space.name, remote.registry)
    remote.output(remote.sh("true", image=image), timeout=SLOW_PULL + 60)
    events = remote.space.get("events", "")["items"]
    assert "Pulling" in [event["reason"] for event in events]
    assert [event["message"] for event in events if event["type"] != "Normal"] == []


def test_what_no_job_has_used_for_a_month_is_removed(remote):
    remote.use_new_work_dir()
    remote.start(allowedOptions=["hold"])
    remote.run(remote.sh("true", image=single_use("unused", remote.registry)), name="old", **NEVER)
    remote.run(remote.sh("echo ran"), **HELD)
    remote.space.wait_phase("Succeeded", "old")
    remote.space.delete("old")
    remote.space.wait_gone("old")
    job = remote.job()
    until(lambda: len(remote.job_files()) == 1, "the old job's directory to go")
    remote.agent.kill()

    age_images_and_runners(remote)
    (unused_image,) = remote.work.glob("images/unused-*")
    unused_runner = add_runner(remote, "0123456789abcdef", days=31)
    recent_runner = add_runner(remote, "fedcba9876543210", days=29)
    remote.start(allowedOptions=["hold"])
    until(lambda: not unused_image.exists(), "the unused image to go")
    until(lambda: not unused_runner.exists(), "the unused runner to go")
    remote.slurm("scontrol", "release", job)
    remote.space.wait_phase("Succeeded")
    assert remote.logs() == "ran\n"
    assert recent_runner.exists()


def test_a_stray_file_among_the_jobs_is_ignored(remote):
    remote.start(runtime="none")
    remote.space.api.wait_ready(remote.space.name)
    (root,) = remote.work.glob(f"nodes/{remote.space.name}-*")
    stray = root / "notes.txt"
    remote.slurm.as_user("touch", stray)
    try:
        assert remote.output(remote.sh("echo ran")) == "ran\n"
        assert stray.exists()
    finally:
        stray.unlink(missing_ok=True)


def test_jobs_of_the_second_release_go_on_under_this_one(remote):
    def serving(port, code):
        script = f"""
            echo page > /tmp/index.html
            httpd -h /tmp -p {port}
            echo begun
            until [ -e /tmp/go ]; do sleep 0.2; done
            echo done
            exit {code}
        """
        return remote.sh(script)

    ports = {"running": 8080, "queued": 8081}
    codes = {"running": 3, "queued": 0}
    remote.use_new_work_dir()
    remote.start(variables=code_of(SECOND), allowedOptions=["hold"])
    remote.run(serving(ports["running"], codes["running"]), name="running", **NEVER)
    remote.run(serving(ports["queued"], codes["queued"]), name="queued", **HELD)
    remote.space.wait_ready("running")
    jobs = {name: remote.job(name) for name in ports}
    remote.agent.terminate()
    remote.agent.wait(30)

    age_images_and_runners(remote)  # the jobs still need them
    remote.start(allowedOptions=["hold"])
    until(lambda: len(list(remote.work.glob("runners/*/__main__.py"))) == 2, "the new runner")
    for name, port in ports.items():
        if name == "queued":
            remote.slurm("scontrol", "release", jobs[name])
        remote.space.wait_ready(name)
        assert until(lambda name=name: remote.logs(pod=name), "its first line") == "begun\n"
        done = remote.kubectl("exec", "-i", name, "--", "cat", input=b"typed")
        assert done.stdout == b"typed", done.stderr
        with socket.create_connection(("127.0.0.1", remote.forward(port, name)), 30) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            assert client.makefile("rb").read().endswith(b"page\n")
        remote.kubectl("exec", name, "--", "touch", "/tmp/go")
    for name, code in codes.items():
        pod = remote.space.wait_phase("Failed" if code else "Succeeded", name)
        assert terminated(pod)["exitCode"] == code
        assert remote.logs(pod=name) == "begun\ndone\n"
        assert remote.job(name) == jobs[name]
