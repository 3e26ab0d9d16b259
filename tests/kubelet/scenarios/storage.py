"""The node's own files in a pod: hostPath volumes, and claims."""

from tests.kubelet.lab import layout
from tests.kubelet.manifests import HOST_SHARED, mount, resource, sh, volume
from tests.kubelet.points import event, succeeded, waiting
from tests.kubelet.scenario import OUTCOME, one_pod, scenario
from tests.support.engines import run

FAILED_MOUNT = event("FailedMount")
CLAIM = volume(persistentVolumeClaim={"claimName": "claim"})
ON_THE_NODE = {
    "required": {
        "nodeSelectorTerms": [
            {
                "matchExpressions": [
                    {"key": "kubernetes.io/hostname", "operator": "In", "values": [layout.NODE]}
                ]
            }
        ]
    }
}
DATA = f"{HOST_SHARED}/data"


def host_path(name, kind, path):
    return volume(name, hostPath={"type": kind, "path": path})


def try_writing(path):
    return f"touch {path}/new 2> /dev/null && echo writable || echo read-only"


one_pod(
    "host_paths_are_made_on_request",
    sh("stat -c '%n %F %a' /dir /file", volumeMounts=[mount("dir"), mount("file")]),
    volumes=[
        host_path("dir", "DirectoryOrCreate", f"{HOST_SHARED}/deep/dir"),
        host_path("file", "FileOrCreate", f"{HOST_SHARED}/file"),
    ],
    shows=("/dir directory 755", "/file regular empty file 644"),
)
one_pod(
    "an_untyped_host_path_that_is_missing_becomes_a_directory",
    sh("stat -c %F /v", volumeMounts=[mount()]),
    volumes=[host_path("v", "", DATA)],
    shows="main.log: directory",
)
one_pod(
    "a_character_device_is_mounted",
    sh("stat -c %F /v", volumeMounts=[mount()]),
    volumes=[host_path("v", "CharDevice", "/dev/null")],
    shows="main.log: character special file",
)
for kind, name, path in [
    ("Directory", "a_missing_directory", DATA),
    ("File", "a_directory_that_should_be_a_file", HOST_SHARED),
    ("Socket", "a_directory_that_should_be_a_socket", HOST_SHARED),
    ("BlockDevice", "a_character_device_that_should_be_a_block_device", "/dev/null"),
    ("FileOrCreate", "a_file_to_make_in_a_missing_directory", f"{DATA}/file"),
]:
    one_pod(
        f"{name}_holds_the_pod",
        sh("true", volumeMounts=[mount()]),
        volumes=[host_path("v", kind, path)],
        until=FAILED_MOUNT,
        shows="main.state: waiting ContainerCreating",
    )


def run_over_a_submount(trial, **mount_fields):
    (inner := trial.shared / "data/inner").mkdir(parents=True)
    run("mount", "-t", "tmpfs", "tmpfs", inner)
    script = f"{try_writing('/v')}; {try_writing('/v/inner')}"
    main = sh(script, volumeMounts=[mount(readOnly=True, **mount_fields)])
    trial.run(main, volumes=[host_path("v", "Directory", DATA)])


def note_mount_status(trial):
    mounts = trial.space.pod("pod")["status"]["containerStatuses"][0].get("volumeMounts", ())
    modes = {entry["name"]: entry.get("recursiveReadOnly") for entry in mounts}
    trial.note("recursiveReadOnly", modes.get("v"))


@scenario("main.log: read-only\npod/main.log: writable")
def a_read_only_mount_is_not_recursive_by_default(trial):
    run_over_a_submount(trial, recursiveReadOnly="Disabled")
    trial.observe(succeeded)


@scenario("main.log: read-only")
def recursive_read_only_may_be_optional(trial):
    run_over_a_submount(trial, recursiveReadOnly="IfPossible")
    trial.observe(succeeded)


@scenario("recursiveReadOnly: Disabled")
def the_status_says_whether_a_mount_is_recursively_read_only(trial):
    run_over_a_submount(trial)
    trial.wait(succeeded)
    note_mount_status(trial)


@scenario("phase: Pending", focus=OUTCOME)
def recursive_read_only_is_never_given_in_part(trial):
    run_over_a_submount(trial, recursiveReadOnly="Enabled")
    trial.observe(succeeded | waiting("CreateContainerConfigError"))


def bind_claim(trial, **source):
    (trial.shared / "data").mkdir(exist_ok=True)
    (trial.shared / "data/note").write_text("stored")
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    size = {"storage": "1Gi"}
    trial.create(
        resource("PersistentVolume", "NAMESPACE", spec={**common, "capacity": size, **source}),
        resource(
            "PersistentVolumeClaim",
            "claim",
            spec={**common, "resources": {"requests": size}, "volumeName": "NAMESPACE"},
        ),
    )
    trial.until(
        lambda: trial.space.get("persistentvolumeclaims", "claim")["status"]["phase"] == "Bound",
        "the claim to be bound",
    )


# The node may ask for the claim or its volume before the API server's authorizer knows of the pod.
EARLY = ("*/event.FailedMount",)


@scenario("main.log: stored", "written: back", racy=EARLY)
def a_claim_gives_a_host_path_volume(trial):
    bind_claim(trial, hostPath={"path": DATA})
    trial.run(sh("cat /v/note; echo back > /v/reply", volumeMounts=[mount()]), volumes=[CLAIM])
    trial.observe(succeeded)
    trial.note("written", (trial.shared / "data/reply").read_text())


@scenario("main.log: stored", "main.log: 2775 2000", racy=EARLY)
def a_claim_gives_a_local_volume_to_the_fs_group(trial):
    bind_claim(trial, local={"path": DATA}, nodeAffinity=ON_THE_NODE)
    main = sh("stat -c '%a %g' /v /v/note; cat /v/note", volumeMounts=[mount()])
    trial.run(main, volumes=[CLAIM], securityContext={"fsGroup": 2000})
    trial.observe(succeeded)


@scenario("main.log: read-only", racy=EARLY)
def a_read_only_claim_takes_no_writes(trial):
    bind_claim(trial, local={"path": DATA}, nodeAffinity=ON_THE_NODE)
    claim = volume(persistentVolumeClaim={"claimName": "claim", "readOnly": True})
    trial.run(sh(try_writing("/v"), volumeMounts=[mount()]), volumes=[claim])
    trial.observe(succeeded)


@scenario("held/main.state: waiting ContainerCreating", "main.log: stored", slow=True)
def a_missing_claim_holds_the_pod_until_it_is_bound(trial):
    trial.run(sh("cat /v/note", volumeMounts=[mount()]), volumes=[CLAIM])
    trial.observe(FAILED_MOUNT, label="held")
    bind_claim(trial, hostPath={"path": DATA})
    trial.observe(succeeded)
