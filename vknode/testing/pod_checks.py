"""The checks that a container gets what its pod asks for: variables, files and init containers.

They have the form that `checks.py` describes. A provider need not have `logs` or `exec`, so each
script looks for itself, and exits with `EXIT_CODE` if it finds what it should.
"""

from dataclasses import replace

from vknode.contract.pod import Pod
from vknode.contract.provider import Provider
from vknode.contract.runtime import ContainerRuntime
from vknode.pods.resolve.inputs import plain_pod
from vknode.pods.resolve.volumes import mountable
from vknode.testing.checks import EXIT, EXIT_CODE, IDLE, MakeManifest
from vknode.testing.rig import NotApplicable, Rig, Trial

_NAME = "conformance"  # for the volume, its ConfigMap, its mount and the init container
_READ_FILE = f"read word < /{_NAME}/file"


async def variables(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a text that needs quoting arrives the same as a variable and as an argument."""
    needs_quoting = "a,b='c'  \"d\" $e"
    manifest = make_manifest(f'[ "$CONFORMANCE" = "$0" ] && {EXIT}')
    main = manifest["spec"]["containers"][0]
    main["env"] = [*main.get("env", ()), {"name": "CONFORMANCE", "value": needs_quoting}]
    main["args"] = [needs_quoting]
    trial = await rig.submit(manifest)
    rule = "A container must get its `env` and `args` as they are"
    code = await rig.exit_code(trial, rule)
    assert code == EXIT_CODE, rule


async def mounts(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that a container can read the file of a ConfigMap that it mounts."""
    script = f'{_READ_FILE}; [ "$word" = old ] && {EXIT}'
    trial = _trial_with_volume(rig, make_manifest, script)
    await rig.start(trial)
    rule = "A container must find the files of a volume at the path of its mount"
    code = await rig.exit_code(trial, rule)
    assert code == EXIT_CODE, rule


async def updated_files(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that `update` brings a changed file to a container that is running."""
    if _has_local_volumes(rig):
        raise NotApplicable("vknode updates local volumes itself")
    script = f'until {_READ_FILE}; [ "$word" = new ]; do sleep 1; done; {EXIT}'
    trial = _trial_with_volume(rig, make_manifest, script)
    await rig.start(trial)
    await rig.pause()

    trial.pod = plain_pod(dict(trial.pod.manifest), {_NAME: {"file": b"new\n"}})
    rule = "update must bring changed files to the container, or its token expires"
    await rig.call(rule, rig.provider.update, trial.pod_run, trial.pod)
    code = await rig.exit_code(trial, rule)
    assert code == EXIT_CODE, rule


async def init_containers(rig: Rig, make_manifest: MakeManifest) -> None:
    """Check that an init container runs, and that its failure ends the run."""
    if not (isinstance(rig.provider, Provider) and rig.provider.runs_init_containers):
        raise NotApplicable("the provider does not run init containers itself")
    manifest = make_manifest(IDLE)
    failing = make_manifest(EXIT)["spec"]["containers"][0]
    manifest["spec"].setdefault("initContainers", []).append(failing | {"name": _NAME})
    trial = await rig.submit(manifest)
    rule = "With runs_init_containers, an init container that fails must end the run"
    code = await rig.exit_code(trial, rule, container=_NAME)
    assert code == EXIT_CODE, f"{rule}, with its exit code"


def _trial_with_volume(rig: Rig, make_manifest: MakeManifest, script: str) -> Trial:
    """Return a trial whose container mounts a ConfigMap, with a file that holds the word `old`."""
    volume = {"name": _NAME, "configMap": {"name": _NAME, "defaultMode": 0o644}}
    mount = {"name": _NAME, "mountPath": f"/{_NAME}"}
    manifest = make_manifest(script)
    spec = manifest["spec"]
    spec.setdefault("volumes", []).append(volume)
    spec["containers"][0].setdefault("volumeMounts", []).append(mount)

    provider = rig.provider
    if not (provider.needs_files and mountable(volume, provider.volume_kinds)):
        raise NotApplicable("the provider does not mount the files of ConfigMaps")
    why = provider._why_refused(manifest)
    if why:
        raise NotApplicable(f"the provider refuses a pod with a volume: {why}")

    trial = rig.new_trial(manifest)
    trial.pod = plain_pod(manifest, {_NAME: {"file": b"old\n"}})
    if _has_local_volumes(rig):
        trial.pod = _with_local_files(rig, trial.pod)
    return trial


def _has_local_volumes(rig: Rig) -> bool:
    return isinstance(rig.provider, ContainerRuntime) and rig.provider.local_volumes


def _with_local_files(rig: Rig, pod: Pod) -> Pod:
    """Write the volume's file to disk, as vknode would, and return the pod with its path."""
    directory = rig.directory / "pods" / _NAME
    directory.mkdir(parents=True)
    content = pod.volumes[_NAME].files["file"].data
    (directory / "file").write_bytes(content)
    main, *others = pod.containers
    local_mounts = [replace(mount, local_path=directory) for mount in main.mounts]
    return replace(pod, containers=[replace(main, mounts=local_mounts), *others])
