"""The checks that a container gets what its pod asks for. Each script exits 7 if it does."""

from dataclasses import replace

from vknode.contract.pod import Pod
from vknode.contract.provider import Provider
from vknode.pods.resolve.inputs import plain_pod
from vknode.pods.resolve.volumes import mountable
from vknode.runtime.base import ContainerRuntime
from vknode.testing.checks import IDLE, Manifest
from vknode.testing.rig import NotApplicable, Rig, Subject

_NAME = "conformance"
_READ = f"read word < /{_NAME}/file"


async def variables(rig: Rig, manifest: Manifest) -> None:
    pod = manifest('[ "$CONFORMANCE" = "$0" ] && exit 7')
    main, value = pod["spec"]["containers"][0], "a,b='c'  \"d\" $e"
    main["env"] = [*main.get("env", ()), {"name": "CONFORMANCE", "value": value}]
    main["args"] = [value]
    await rig.start(subject := rig.subject(pod))
    rule = "A container must get its `env` and `args` as they are"
    assert await rig.exit_code(subject, rule) == 7, rule


async def mounts(rig: Rig, manifest: Manifest) -> None:
    subject = _with_volume(rig, manifest, f'{_READ}; [ "$word" = old ] && exit 7')
    await rig.start(subject)
    rule = "A container must find the files of a volume at the path of its mount"
    assert await rig.exit_code(subject, rule) == 7, rule


async def updated_files(rig: Rig, manifest: Manifest) -> None:
    if _has_local_volumes(rig):
        raise NotApplicable("vknode updates local volumes itself")
    script = f'until {_READ}; [ "$word" = new ]; do sleep 1; done; exit 7'
    await rig.start(subject := _with_volume(rig, manifest, script))
    await rig.pause()
    subject.pod = plain_pod(dict(subject.pod.manifest), {_NAME: {"file": b"new\n"}})
    rule = "update must bring changed files to the container, or its token expires"
    await rig.call(rule, rig.provider.update, subject.whole, subject.pod)
    assert await rig.exit_code(subject, rule) == 7, rule


async def init_containers(rig: Rig, manifest: Manifest) -> None:
    if not (isinstance(rig.provider, Provider) and rig.provider.runs_init_containers):
        raise NotApplicable("the provider does not run init containers itself")
    pod, init = manifest(IDLE), manifest("exit 7")["spec"]["containers"][0]
    pod["spec"].setdefault("initContainers", []).append(init | {"name": _NAME})
    await rig.start(subject := rig.subject(pod))
    rule = "With runs_init_containers, an init container that fails must end the run"
    assert await rig.exit_code(subject, rule, _NAME) == 7, f"{rule}, with its exit code"


def _with_volume(rig: Rig, manifest: Manifest, script: str) -> Subject:
    pod, provider = manifest(script), rig.provider
    pod["spec"].setdefault("volumes", []).append(
        volume := {"name": _NAME, "configMap": {"name": _NAME, "defaultMode": 0o644}}
    )
    mount = {"name": _NAME, "mountPath": f"/{_NAME}"}
    pod["spec"]["containers"][0].setdefault("volumeMounts", []).append(mount)
    if not (provider.needs_files and mountable(volume, provider.volume_kinds)):
        raise NotApplicable("the provider does not mount the files of ConfigMaps")
    if why := provider.refusal(pod):
        raise NotApplicable(f"the provider refuses a pod with a volume: {why}")
    subject = rig.subject(pod)
    subject.pod = plain_pod(pod, {_NAME: {"file": b"old\n"}})
    if _has_local_volumes(rig):
        subject.pod = _with_local_files(rig, subject.pod)
    return subject


def _has_local_volumes(rig: Rig) -> bool:
    return isinstance(rig.provider, ContainerRuntime) and rig.provider.local_volumes


def _with_local_files(rig: Rig, pod: Pod) -> Pod:
    (directory := rig.directory / "pods" / _NAME).mkdir(parents=True)
    (directory / "file").write_bytes(pod.volumes[_NAME].files["file"].data)
    main, *others = pod.containers
    local = [replace(mount, local_path=directory) for mount in main.mounts]
    return replace(pod, containers=[replace(main, mounts=local), *others])
