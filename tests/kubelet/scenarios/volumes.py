"""emptyDir, configMap, secret, downwardAPI and projected volumes."""

from tests.kubelet.manifests import (
    await_file,
    config_map,
    encoded,
    env,
    field,
    mount,
    resource,
    secret,
    sh,
    volume,
)
from tests.kubelet.points import event, printed, succeeded, waiting
from tests.kubelet.scenario import one_pod, scenario

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
CONFIG = volume(configMap={"name": "config"})
SECRET = volume(secret={"secretName": "secret"})
EMPTY = volume(emptyDir={})
TOKEN = volume(projected={"sources": [{"serviceAccountToken": {"path": "token"}}]})
LIST = "cd /v; for file in *; do stat -L -c '%n %a %u:%g' $file; done"
READ = "cd /v; grep '' * /dev/null"
TRY_WRITING = "touch /v/new 2> /dev/null && echo writable || echo read-only"
FILE_SYSTEM = "stat -f -c %T"


def reader(script, name="main", **fields):
    return sh(script, name, volumeMounts=[mount()], **fields)


one_pod(
    "an_empty_dir_is_shared_and_open_to_all",
    reader("stat -c '%a %u:%g' /v; cat /v/note"),
    initContainers=[reader("echo passed > /v/note", "first")],
    volumes=[EMPTY],
    shows=("main.log: 777 0:0", "main.log: passed"),
)
one_pod(
    "an_empty_dir_is_on_disk",
    reader(f"test `{FILE_SYSTEM} /v` != tmpfs; echo disk"),
    volumes=[EMPTY],
    shows="main.log: disk",
)
one_pod(
    "a_memory_empty_dir_is_a_tmpfs_of_its_size",
    reader(
        f"{FILE_SYSTEM} /v; df -k /v | awk 'END {{ print $2 }}';"
        " dd if=/dev/zero of=/v/big bs=1M count=9 2> /dev/null || echo full; rm /v/big"
    ),
    volumes=[volume(emptyDir={"medium": "Memory", "sizeLimit": "8Mi"})],
    shows=("main.log: tmpfs", "main.log: 8192", "main.log: full"),
)
one_pod(
    "a_memory_empty_dir_is_as_large_as_the_pods_limit",
    reader("df -k /v | awk 'END { print $2 }'", resources={"limits": {"memory": "64Mi"}}),
    volumes=[volume(emptyDir={"medium": "Memory"})],
    shows="main.log: 65536",
)
one_pod(
    "fs_group_owns_an_empty_dir",
    reader("stat -c '%a %u:%g' /v; touch /v/new; stat -c %u:%g /v/new"),
    volumes=[EMPTY],
    securityContext={"runAsUser": 1000, "runAsGroup": 1000, "fsGroup": 2000},
    shows=("main.log: 2777 0:2000", "main.log: 1000:2000"),
)
one_pod(
    "a_read_only_mount_takes_no_writes",
    sh(TRY_WRITING, volumeMounts=[mount(readOnly=True)]),
    volumes=[EMPTY],
    shows="main.log: read-only",
)
one_pod(
    "mounts_nest",
    sh("cat /v/inner/a", volumeMounts=[mount("inner", "/v/inner"), mount()]),
    volumes=[EMPTY, CONFIG | {"name": "inner"}],
    given=[config_map(a="nested")],
    shows="main.log: nested",
)

one_pod(
    "a_config_map_gives_read_only_files",
    reader(f"{LIST}; {READ}; {TRY_WRITING}; readlink text"),
    volumes=[CONFIG],
    given=[resource("ConfigMap", "config", data={"text": "a"}, binaryData={"blob": encoded("b")})],
    shows=("text 644 0:0", "blob:b", "read-only", "..data/text"),
)
one_pod(
    "items_choose_paths_and_modes",
    reader("cd /v; ls; stat -L -c '%n %a' deep deep/a b"),
    volumes=[
        volume(
            configMap={
                "name": "config",
                "defaultMode": 0o440,
                "items": [{"key": "a", "path": "deep/a", "mode": 0o755}, {"key": "b", "path": "b"}],
            }
        )
    ],
    given=[config_map(a="1", b="2", c="3")],
    shows=("deep/a 755", "b 440"),
)
one_pod(
    "an_optional_source_may_be_absent",
    reader("ls /v | wc -l"),
    volumes=[volume(secret={"secretName": "absent", "optional": True})],
    shows="main.log: 0",
)
one_pod(
    "a_secret_is_on_a_tmpfs",
    reader(f"{FILE_SYSTEM} /v; {LIST}; {READ}; {TRY_WRITING}"),
    volumes=[SECRET],
    given=[secret(a="hidden")],
    shows=("main.log: tmpfs", "a:hidden"),
)
one_pod(
    "fs_group_can_read_a_private_secret",
    reader(f"{LIST}; {READ}"),
    volumes=[volume(secret={"secretName": "secret", "defaultMode": 0o400})],
    securityContext={"runAsUser": 1000, "fsGroup": 2000},
    given=[secret(a="hidden")],
    shows=("a 440 0:2000", "a:hidden"),
)
one_pod(
    "the_downward_api_gives_files",
    reader(f"{FILE_SYSTEM} /v; {READ}", resources={"limits": {"memory": "64Mi"}}),
    volumes=[
        volume(
            downwardAPI={
                "items": [
                    {"path": "labels", **field("metadata.labels")},
                    {"path": "name", **field("metadata.name")},
                    {
                        "path": "memory",
                        "resourceFieldRef": {"containerName": "main", "resource": "limits.memory"},
                    },
                ]
            }
        )
    ],
    metadata={"labels": {"b": "2", "a": "1"}},
    shows=('labels:a="1"', "memory:67108864"),
)
one_pod(
    "a_projection_joins_its_sources",
    reader(f"{LIST}; {READ}"),
    volumes=[
        volume(
            projected={
                "defaultMode": 0o444,
                "sources": [
                    {"configMap": {"name": "config"}},
                    {"secret": {"name": "secret", "items": [{"key": "b", "path": "renamed"}]}},
                    {"downwardAPI": {"items": [{"path": "name", **field("metadata.name")}]}},
                ],
            }
        )
    ],
    given=[config_map(a="1"), secret(b="2")],
    shows=("a:1", "renamed:2", "name 444"),
)

one_pod(
    "the_default_token_is_on_a_tmpfs",
    sh(f"cd {ACCOUNT}; {FILE_SYSTEM} .; stat -L -c '%n %a %u:%g' *; cat namespace"),
    automountServiceAccountToken=True,
    shows=("main.log: tmpfs", "token 644 0:0", "main.log: NAMESPACE"),
)
one_pod(
    "a_token_belongs_to_the_pods_only_user",
    reader(LIST),
    volumes=[TOKEN],
    securityContext={"runAsUser": 1000},
    shows="token 600 1000:0",
)
one_pod(
    "a_token_belongs_to_the_fs_group",
    reader(LIST),
    volumes=[TOKEN],
    securityContext={"fsGroup": 2000},
    shows="token 640 0:2000",
)
one_pod(
    "a_token_is_open_to_different_users",
    reader(LIST, securityContext={"runAsUser": 1000}),
    sh("true", "other", securityContext={"runAsUser": 1001}),
    volumes=[TOKEN],
    shows="token 644 0:0",
)


@scenario("audiences: ['vault']", "pod-name: ['pod']")
def a_token_is_bound_to_its_pod_and_audience(trial):
    source = {"serviceAccountToken": {"path": "token", "audience": "vault"}}
    script = f"cp /v/token /shared; echo copied; {await_file('go')}"
    trial.run(reader(script), volumes=[volume(projected={"sources": [source]})])
    trial.observe(printed("copied"))
    review = {"spec": {"token": (trial.shared / "token").read_text(), "audiences": ["vault"]}}
    status = trial.api.create("/apis/authentication.k8s.io/v1/tokenreviews", review)["status"]
    trial.note("audiences", status["audiences"])
    trial.note("pod-name", status["user"]["extra"]["authentication.kubernetes.io/pod-name"])


one_pod(
    "a_sub_path_mounts_one_file",
    sh("cat /v/file", volumeMounts=[mount(path="/v/file", subPath="a")]),
    volumes=[CONFIG],
    given=[config_map(a="single")],
    shows="main.log: single",
)
one_pod(
    "a_sub_path_is_made_from_an_expression",
    reader("cd /v; find . -type f; stat -c %a pod"),
    initContainers=[
        sh(
            "touch /v/file",
            "first",
            env=env(NAME=field("metadata.name")),
            volumeMounts=[mount(subPathExpr="$(NAME)/logs")],
        )
    ],
    volumes=[EMPTY],
    shows="./pod/logs/file",
)


@scenario("held/main.state: waiting CreateContainerConfigError", "main.log: red", slow=True)
def an_empty_variable_in_a_sub_path_holds_the_container(trial):
    main = sh(
        "echo $TEAM",
        env=env(TEAM=field("metadata.annotations['team']")),
        volumeMounts=[mount(subPathExpr="$(TEAM)")],
    )
    trial.run(main, volumes=[EMPTY])
    trial.observe(waiting("CreateContainerConfigError"), label="held")
    trial.patch({"metadata": {"annotations": {"team": "red"}}})
    trial.observe(succeeded)


@scenario("held/main.state: waiting ContainerCreating", "main.log: a:late", slow=True)
def a_missing_config_map_holds_the_pod_until_it_exists(trial):
    trial.run(reader(READ), volumes=[CONFIG])
    trial.observe(event("FailedMount"), label="held")
    trial.create(config_map(a="late"))
    trial.observe(succeeded)


one_pod(
    "a_missing_key_holds_the_init_containers_too",
    reader("true"),
    initContainers=[sh("true", "first")],
    volumes=[volume(secret={"secretName": "secret", "items": [{"key": "no", "path": "no"}]})],
    given=[secret(a="1")],
    until=event("FailedMount"),
    shows=("first.state: waiting PodInitializing", "PodReadyToStartContainers: False"),
)


@scenario("main.log: new old", slow=True)
def a_config_map_changes_in_a_volume_but_not_in_a_sub_path(trial):
    script = "echo up; until grep -q new /v/a; do sleep 0.5; done; echo `cat /v/a` `cat /single`"
    trial.create(config_map(a="old"))
    mounts = [mount(), mount(path="/single", subPath="a")]
    trial.run(sh(script, volumeMounts=mounts), volumes=[CONFIG])
    trial.wait(printed("up"))
    trial.patch({"data": {"a": "new"}}, "config", "configmaps")
    trial.observe(succeeded)


@scenario('main.log: tier="new"', slow=True)
def a_changed_label_reaches_its_file(trial):
    labels = volume(downwardAPI={"items": [{"path": "labels", **field("metadata.labels")}]})
    script = "echo up; until grep new /v/labels; do sleep 0.5; done"
    trial.run(reader(script), volumes=[labels], metadata={"labels": {"tier": "old"}})
    trial.wait(printed("up"))
    trial.patch({"metadata": {"labels": {"tier": "new"}}})
    trial.observe(succeeded)
