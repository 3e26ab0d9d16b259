"""What a pod of `process` can reach of its host, with a root agent and with an ordinary user's."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.shared.sandbox import *  # noqa: F403
from tests.shared.sandbox import NEVER, mount
from tests.support.releases import SECOND, code_of
from tests.support.space import status_of, terminated
from tests.support.tools import tool_dir
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has namespaces")
ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
NO_CAPABILITY = "CapEff:\t0000000000000000\n"


@pytest.fixture(params=["own user", "ordinary user"])
def anyones(request):
    if request.param == "ordinary user":
        request.getfixturevalue("ordinary_user")
    return request.getfixturevalue("sandboxed")


def shown(host, script, *options, pod="p"):
    done = host.kubectl("exec", pod, *options, "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def debug(host, script, **fields):
    debugger = {"spec": {"ephemeralContainers": [host.sh(script, "debugger", **fields)]}}
    host.space.api.patch(f"{host.space.path('pods', 'p')}/ephemeralcontainers", debugger)

    def has_ended(pod):
        statuses = pod["status"].get("ephemeralContainerStatuses", ())
        return any("terminated" in status["state"] for status in statuses)

    host.space.wait(has_ended, "the debugger's end")
    return host.logs("-c", "debugger")


def test_no_command_of_a_pod_reaches_the_agent_the_host_or_another_pod(anyones, agent_settings):
    host, space = anyones, anyones.space
    space.create("secrets", "s", stringData={"KEY": "hush-hush"})
    volumes = [{"name": "s", "secret": {"secretName": "s"}}]
    other = host.idler(envFrom=[{"secretRef": {"name": "s"}}], **mount("s"))
    host.run(other, name="other", volumes=volumes)
    space.wait_ready("other")
    victim = host.processes()[0].pid
    planted = host.directory / "planted"
    script = f"""(
        test -e {agent_settings["kubeconfig"]} && echo key
        cat {host.state}/pods/*/*/s/KEY
        grep -ah 'hush-[h]ush' /proc/{victim}/environ
        test $(cat /proc/{victim}/comm) && kill -0 {victim} && echo signal
        touch {planted} && echo written
        test -w /usr && echo programs
        grep -v '0000000000000000' /proc/self/status | grep CapEff
        echo done
    ) 2>/dev/null"""
    probe = {"exec": {"command": ["sh", "-c", f"{script} > /tmp/probe"]}, "timeoutSeconds": 20}
    hook = {"postStart": {"exec": {"command": ["sh", "-c", f"{script} > /tmp/hook"]}}}
    host.run(host.idler(script, startupProbe=probe | {"periodSeconds": 1}, lifecycle=hook))
    space.wait_ready()
    assert until(host.logs, "its output") == "done\n"
    assert shown(host, f"{script}; cat /tmp/probe /tmp/hook") == "done\n" * 3
    assert debug(host, script) == "done\n"
    assert not planted.exists()


def test_containers_share_what_their_pod_shares_and_nothing_else(anyones):
    host = anyones
    look = "cat /proc/[0-9]*/cmdline 2>/dev/null | grep -ac 'first-[m]ark'"
    first = host.idler("echo first-mark > /dev/shm/f; touch /own /tmp/own", "first")
    second = host.idler(name="second")
    host.run(first, second)
    host.run(first, second, name="shared", shareProcessNamespace=True)
    host.space.wait_ready()
    host.space.wait_ready("shared")
    script = f"cat /dev/shm/f; ls /own /tmp/own 2>/dev/null; {look}; readlink /proc/self/ns/ipc"
    *apart, ipc = shown(host, script, "-c", "second").split()
    *together, other_ipc = shown(host, script, "-c", "second", pod="shared").split()
    assert (apart, together) == (["first-mark", "0"], ["first-mark", "1"])
    assert shown(host, "readlink /proc/self/ns/ipc", "-c", "first").strip() == ipc != other_ipc
    assert debug(host, look, targetContainerName="first") == "1\n"


def test_visible_paths_show_read_only_but_nothing_private(anyones, agent_settings):
    host, kubeconfig = anyones, Path(agent_settings["kubeconfig"])
    host.directory.chmod(0o755)
    (host.directory / "public").write_text("public\n")
    host.start(visiblePaths=f" {host.directory}/ , {kubeconfig}")
    script = f"""
        cd {host.directory}; exec 2>/dev/null
        cat public provider.json {kubeconfig} new/file; ls state; touch public || echo sealed
    """
    main = host.sh(script, **mount("v", f"{host.directory}/new"))
    assert host.output(main, volumes=[{"name": "v"}]) == "public\nsealed\n"
    assert not (host.directory / "new").exists()


def test_a_pod_without_a_token_does_not_find_the_agents(wrap_agent, tmp_path, request):
    (account := tmp_path / "account").mkdir()
    (account / "token").write_text("the agent's")
    bubblewrap = tool_dir("bubblewrap") / "bwrap"
    as_in_a_pod = f"--dev-bind / / --tmpfs /run --ro-bind {account} {ACCOUNT.resolve()}"
    wrap_agent(f"{bubblewrap} --die-with-parent {as_in_a_pod}")
    host = request.getfixturevalue("sandboxed")
    main = host.sh(f"cat {ACCOUNT}/token 2>/dev/null; ls /run")
    assert host.output(main, automountServiceAccountToken=False) == ""


@pytest.mark.parametrize("isolation", ["sandbox", "none"])
def test_a_pods_variables_reach_only_its_own_commands(sandboxed, is_root, isolation):
    host = sandboxed
    host.start(isolation=isolation)
    spec = {"securityContext": {"runAsUser": 1000}} if is_root else {}
    main = host.sh("", env=[{"name": "LD_SHOW_AUXV", "value": "1"}])
    host.run(main | {"command": ["/bin/sleep", "600"]}, **spec)
    host.space.wait_ready()
    for output in (until(host.logs, "its output"), shown(host, ":")):
        programs = [line.split()[1] for line in output.splitlines() if "AT_EXECFN" in line]
        assert [Path(program).name for program in programs] in (["sleep"], ["sh"])


@pytest.mark.parametrize("isolation", ["sandbox", "none"])
def test_dropped_capabilities_are_gone_and_allowed_ones_are_given(sandboxed, is_root, isolation):
    host = sandboxed
    host.start(isolation=isolation, allowedCapabilities=["CHOWN"])
    security = {"capabilities": {"drop": ["ALL"]}, "allowPrivilegeEscalation": False}
    adding = {"capabilities": {"drop": ["ALL"], "add": ["CAP_chown"]}}
    script = "grep -e CapEff -e NoNewPrivs /proc/self/status"
    host.run(host.sh(script, securityContext=adding), name="adds", **NEVER)
    dropped = host.output(host.sh(script, securityContext=security))
    assert dropped == f"{NO_CAPABILITY}NoNewPrivs:\t1\n"
    host.space.wait_phase("Succeeded", "adds")
    assert int(host.logs(pod="adds").split()[1], 16) == is_root
    assert not host.space.events("FieldsIgnored")


def test_a_container_over_its_memory_limit_is_killed(anyones):
    host, limited = anyones, {"resources": {"limits": {"memory": "32Mi"}}}
    hungry = host.sh("{ head -c 300M /dev/zero; sleep 20; } | tail -c 300M >/dev/null", **limited)
    host.run(hungry, name="hungry", **NEVER)
    sizes = "df --output=size /dev /dev/shm | tail -n 2"
    modest = host.sh(f"head -c 300M /dev/zero | wc -c; {sizes}", **limited)
    assert host.output(modest).split() == ["314572800", "32768", "32768"]
    end = terminated(host.space.wait_phase("Failed", "hungry"))
    assert (end["reason"], end["exitCode"]) == ("OOMKilled", 137)
    assert not host.space.events("FieldsIgnored")


def test_a_secret_is_in_memory_without_root_and_goes_when_its_pod_ends(ordinary_user, sandboxed):
    host = sandboxed
    host.space.create("secrets", "s", stringData={"key": "hush-hush"})
    main = host.sh("stat -fc %T /s; until [ -e /tmp/go ]; do sleep 0.1; done", **mount("s"))
    host.run(main, volumes=[{"name": "s", "secret": {"secretName": "s"}}], **NEVER)
    host.space.wait_ready()
    assert until(host.logs, "its output") == "tmpfs\n"
    (file,) = (path.resolve() for path in host.state.glob("pods/*/shm/s/key"))
    assert file.parents[2].stat().st_mode & 0o777 == 0o700
    host.kubectl("exec", "p", "--", "touch", "/tmp/go")
    host.space.wait_phase("Succeeded")
    until(lambda: not file.parents[2].exists(), "the Secret to go")
    assert host.logs() == "tmpfs\n"


@pytest.mark.parametrize("isolation", ["sandbox", "none"])
def test_a_missing_working_directory_is_made_but_not_on_the_host(sandboxed, isolation):
    host, elsewhere = sandboxed, sandboxed.directory / "not/there"
    host.start(isolation=isolation)
    host.run(host.sh("touch f", workingDir=str(elsewhere)), name="elsewhere", **NEVER)
    main = host.sh("pwd; touch f", workingDir="/v/new/deep", **mount("v"))
    assert host.output(main, volumes=[{"name": "v"}]) == "/v/new/deep\n"
    host.space.wait_phase("Succeeded", "elsewhere")
    assert not elsewhere.parent.exists()


def test_a_link_in_a_volume_makes_no_mount_point_on_the_host(sandboxed):
    host, target = sandboxed, sandboxed.directory / "target"
    target.mkdir()
    trap = host.sh(f"ln -s /oldroot{target} /v/link", "trap", **mount("v"))
    mounts = [{"name": "v", "mountPath": "/v"}, {"name": "w", "mountPath": "/v/link/point"}]
    volumes = [{"name": "v"}, {"name": "w"}]
    host.output(host.sh("true", volumeMounts=mounts), initContainers=[trap], volumes=volumes)
    assert list(target.iterdir()) == []


def test_an_agent_that_cannot_make_the_sandbox_exits_and_names_the_way_out(spawn_agent, tmp_path):
    config = tmp_path / "config.json"
    for bubblewrap in ("not-installed", shutil.which("false")):
        config.write_text(json.dumps({"bubblewrap": bubblewrap}))
        agent = spawn_agent(provider="process", provider_config=config, state_dir=tmp_path / "s")
        assert (agent.wait(60), "`isolation: none`" in agent.output) == (2, True)


def test_pods_of_the_second_release_run_on_and_new_containers_get_a_sandbox(sandboxed):
    host, space = sandboxed, sandboxed.space
    old = host.start(variables=code_of(SECOND))
    look = f"test -e {host.state} && echo host || echo sandbox"
    host.run(host.idler(look, **mount("v")), host.idler(name="second"), volumes=[{"name": "v"}])
    before = status_of(space.wait_ready())
    old.terminate()
    assert old.wait(30) == 0
    host.start()
    until(lambda: host.kubectl("exec", "p", "--", "true").returncode == 0, "an exec")
    assert host.logs() == "host\n"
    debugged = debug(
        host, f"{look}; ls /proc/{os.getpid()} 2>/dev/null", targetContainerName="main"
    )
    assert debugged == "sandbox\n"
    after = status_of(space.pod())
    assert (after["containerID"], after["state"]) == (before["containerID"], before["state"])
