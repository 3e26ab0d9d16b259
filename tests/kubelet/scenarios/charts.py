"""Combinations of volumes, users and variables that popular charts use."""

from tests.kubelet.lab import images
from tests.kubelet.manifests import (
    IDLE,
    config_map,
    env,
    exec_action,
    field,
    idle,
    mount,
    probe,
    record,
    resource,
    secret,
    sh,
    volume,
)
from tests.kubelet.points import gone, idling, printed, ready, recorded, succeeded
from tests.kubelet.scenario import DOCKER, LOCAL, one_pod, scenario

EMPTY = volume(emptyDir={})
CONFIG = volume("config", configMap={"name": "config"})
SECRET = volume("secret", secret={"secretName": "secret"})
ACCESS = "stat -L -c '%n %a %u:%g'"
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}
SERVICE_USER = {"runAsUser": 1001, "runAsGroup": 1001, "fsGroup": 1001}

one_pod(
    "a_restricted_server_writes_to_sub_paths_that_an_init_container_filled",
    sh(
        f"{ACCESS} /tmp /opt/app/plugins /opt/app/logs; cat /opt/app/plugins/a; touch /tmp/b",
        securityContext=RESTRICTED,
        volumeMounts=[
            mount(path="/tmp", subPath="tmp"),
            mount(path="/opt/app/plugins", subPath="plugins"),
            mount(path="/opt/app/logs", subPath="var/logs"),
        ],
    ),
    initContainers=[
        sh(
            "mkdir /v/plugins; echo plugin > /v/plugins/a",
            "prepare",
            securityContext=RESTRICTED,
            volumeMounts=[mount()],
        )
    ],
    volumes=[EMPTY],
    securityContext=SERVICE_USER,
    shows=("main.log: /tmp 2777", "main.log: plugin"),
    on=DOCKER,
)
one_pod(
    "a_root_init_container_hands_the_data_to_the_server",
    sh(f"touch /v/data/new; {ACCESS} /v /v/data /v/data/new", volumeMounts=[mount()]),
    initContainers=[
        sh(
            "mkdir /v/data; chown -R 472:472 /v; chmod 700 /v",
            "chown",
            securityContext={
                "runAsUser": 0,
                "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "FOWNER"]},
            },
            volumeMounts=[mount()],
        )
    ],
    volumes=[EMPTY],
    securityContext={"runAsUser": 472, "runAsGroup": 472, "fsGroup": 472},
    shows="/v/data/new 644 472:472",
    on=DOCKER,
)
one_pod(
    "one_config_map_is_mounted_whole_and_as_files_beside_itself",
    sh(
        "cd /app; find . ! -path '*/..*' | sort; cat main.py config/extra.py secret/key",
        volumeMounts=[
            mount("config", "/app/main.py", subPath="main.py"),
            mount("config", "/app/config/"),
            mount("secret", "/app/secret/"),
        ],
    ),
    volumes=[CONFIG, SECRET],
    given=[config_map(**{"main.py": "first\n", "extra.py": "second\n"}), secret(key="third")],
    shows=("main.log: ./config/extra.py", "main.log: third"),
    on=LOCAL,
)
one_pod(
    "files_and_scripts_are_mounted_inside_the_home_volume",
    sh(
        f"cd /v; {ACCESS} conf conf/app.ini init.d; cat conf/app.ini init.d/app.ini",
        volumeMounts=[
            mount("config", "/v/conf/app.ini", subPath="app.ini"),
            mount("config", "/v/init.d"),
            mount(),
        ],
    ),
    volumes=[EMPTY, CONFIG],
    given=[config_map(**{"app.ini": "setting\n"})],
    securityContext=SERVICE_USER,
    shows="main.log: setting",
    on=LOCAL,
)
one_pod(
    "a_key_store_made_by_an_init_container_is_mounted_as_a_file",
    sh(
        f"{ACCESS} /app/keys; echo more >> /app/keys; cat /app/keys",
        volumeMounts=[mount(path="/app/keys", subPath="keys")],
    ),
    initContainers=[
        sh(
            "cat /secret/key > /v/keys; chmod 600 /v/keys",
            "keys",
            volumeMounts=[mount(), mount("secret")],
        )
    ],
    volumes=[EMPTY, SECRET],
    given=[secret(key="stored\n")],
    securityContext=SERVICE_USER,
    shows=("/app/keys 600 1001:1001", "main.log: more"),
    on=LOCAL,
)
one_pod(
    "secret_files_are_mounted_beside_the_token",
    sh(
        "cat /var/run/secrets/admin; ls /var/run/secrets /var/run/secrets/kubernetes.io/*",
        volumeMounts=[mount("secret", "/var/run/secrets/admin", subPath="key", readOnly=True)],
    ),
    volumes=[SECRET],
    given=[secret(key="password\n")],
    automountServiceAccountToken=True,
    shows=("main.log: password", "main.log: token"),
    on=DOCKER,
)
one_pod(
    "a_mode_meant_as_octal_is_taken_as_decimal",
    sh(f"{ACCESS} /v /v/key /v/none /v/..data", volumeMounts=[mount()]),
    volumes=[
        volume(
            secret={
                "secretName": "secret",
                "defaultMode": 400,
                "items": [{"key": "key", "path": "key"}, {"key": "key", "path": "none", "mode": 0}],
            }
        )
    ],
    given=[secret(key="1")],
    shows=("/v/key 620", "/v/none 0"),
    on=LOCAL,
)
one_pod(
    "the_directories_of_a_projection_belong_to_the_fs_group",
    sh(
        f"cd /v; {ACCESS} . ..data users users/a both /config /config/both; cat both",
        volumeMounts=[mount(), mount("config")],
    ),
    volumes=[
        CONFIG,
        volume(
            projected={
                "sources": [
                    {"configMap": {"name": "config"}},
                    {"secret": {"name": "secret"}},
                    {"secret": {"name": "secret", "items": [{"key": "both", "path": "users/a"}]}},
                ]
            }
        ),
    ],
    given=[config_map(both="from the map"), secret(both="from the secret")],
    securityContext=SERVICE_USER,
    shows="main.log: from the secret",
    on=LOCAL,
)
one_pod(
    "optional_items_and_keys_may_be_missing_one_by_one",
    sh(
        "ls /v; echo ${LEVEL-unset} ${FORMAT-unset} [${EMPTY-unset}] $LINE",
        env=env(
            LEVEL={"configMapKeyRef": {"name": "config", "key": "log.level", "optional": True}},
            FORMAT={"configMapKeyRef": {"name": "absent", "key": "format", "optional": True}},
            EMPTY={"configMapKeyRef": {"name": "config", "key": "empty", "optional": True}},
            LINE="--level=$(LEVEL)",
        ),
        volumeMounts=[mount()],
    ),
    volumes=[
        volume(
            secret={
                "secretName": "secret",
                "optional": True,
                "items": [{"key": key, "path": f"{key}.pem"} for key in ("ca", "key")],
            }
        )
    ],
    given=[config_map(empty=""), secret(key="1")],
    shows=("main.log: key.pem", "unset unset [] --level=$(LEVEL)"),
    on=LOCAL,
)
one_pod(
    "a_config_map_without_data_and_an_unused_volume_hold_nothing_up",
    sh("ls /config | wc -l; readlink /config/..data | cut -c 1-2", volumeMounts=[mount("config")]),
    volumes=[CONFIG, volume("unused", secret={"secretName": "absent"})],
    given=[resource("ConfigMap", "config")],
    shows="main.log: 0",
    on=LOCAL,
)
one_pod(
    "the_command_is_a_script_in_a_config_map",
    {
        "name": "main",
        "image": images.BUSYBOX,
        "command": ["/v/start.sh", "", "two words"],
        "args": ["$(MODE)"],
        "env": env(MODE="primary"),
        "volumeMounts": [mount()],
    },
    volumes=[volume(configMap={"name": "config", "defaultMode": 0o755})],
    given=[config_map(**{"start.sh": '#!/bin/sh\nprintf \'<%s>\' "$0" "$@"\n'})],
    shows="</v/start.sh><><two words><primary>",
    on=LOCAL,
)
one_pod(
    "mount_paths_may_be_relative_or_untidy",
    sh(
        "cat /data/a /app/one/a /app/two:2/a",
        volumeMounts=[
            mount("config", "data"),
            mount("config", "/app//one/"),
            mount("config", "/app/two:2"),
        ],
    ),
    volumes=[CONFIG],
    given=[config_map(a="x")],
    shows="main.log: xxx",
    on=LOCAL,
)
one_pod(
    "an_empty_dir_hides_what_the_image_has_there",
    sh("ls -A /home | wc -l; stat -c %a /home", volumeMounts=[mount(path="/home")]),
    volumes=[EMPTY],
    shows="main.log: 0",
    on=DOCKER,
)
one_pod(
    "a_memory_volume_replaces_dev_shm",
    sh("df -k /dev/shm | awk 'END { print $2 }'", volumeMounts=[mount(path="/dev/shm")]),
    sh("df -k /dev/shm | awk 'END { print $2 }'", "plain"),
    volumes=[volume(emptyDir={"medium": "Memory", "sizeLimit": "100M"})],
    shows="plain.log: 65536",
    on=DOCKER,
)
one_pod(
    "a_member_builds_its_addresses_from_its_own_fields",
    sh(
        "echo $HOSTNAME $HOME $API $PEER; cat /etc/hostname; grep -v : /etc/hosts",
        env=env(
            IP=field("status.podIP"),
            HOSTNAME=field("metadata.name"),
            HOME="/home/store",
            API="http://[$(IP)]:8200",
            PEER="$(HOSTNAME).peers:8201",
        ),
    ),
    hostname="store-0",
    subdomain="peers",
    hostAliases=[{"ip": "127.0.0.1", "hostnames": ["status.localhost", "localhost"]}],
    shows=("pod /home/store http://[POD_IP]:8200 pod.peers:8201", "main.log: store-0"),
    on=DOCKER,
)
one_pod(
    "dotted_names_and_values_of_many_lines_arrive_whole",
    {
        "name": "main",
        "image": images.BUSYBOX,
        "command": ["busybox", "awk", 'BEGIN { print ENVIRON["node.name"] ENVIRON["OPTS"] "|" }'],
        "env": env(**{"node.name": field("metadata.name"), "OPTS": " -Xmx1g\n\t'é' \\n=\n"}),
    },
    shows="main.log: pod -Xmx1g",
    on=LOCAL,
)
one_pod(
    "a_service_with_tcp_and_udp_on_one_port_gives_both_variables",
    sh("env | grep ^NAME_SERVER | sed 's/[0-9]*[.][0-9.]*/IP/' | sort; env | grep -c ^ALIAS || :"),
    initContainers=[sh("sleep 2", "wait")],
    given=[
        resource(
            "Service",
            "name-server",
            spec={
                "ports": [
                    {"name": "udp-53", "port": 53, "protocol": "UDP"},
                    {"name": "tcp-53", "port": 53},
                ]
            },
        ),
        resource("Service", "alias", spec={"type": "ExternalName", "externalName": "host.test"}),
    ],
    shows=("NAME_SERVER_PORT=udp://IP:53", "NAME_SERVER_SERVICE_PORT_TCP_53=53"),
    on=LOCAL,
)
one_pod(
    "a_proxy_keeps_one_capability_however_it_is_spelled",
    sh(
        "grep -E '^(Cap|NoNewPrivs)' /proc/self/status",
        securityContext={
            "runAsUser": 101,
            "capabilities": {"drop": ["all"], "add": ["net_bind_service"]},
        },
    ),
    shows="CapBnd:\t0000000000000400",
    on=DOCKER,
)
one_pod(
    "a_user_from_a_large_range_has_the_root_group",
    sh(f"id -u; id -G; echo $HOME; touch /v/new; {ACCESS} /v /v/new", volumeMounts=[mount()]),
    volumes=[EMPTY],
    securityContext={"runAsUser": 1000680000, "fsGroup": 0, "supplementalGroups": [0, 65534]},
    shows="/v/new 644 1000680000:0",
    on=DOCKER,
)
one_pod(
    "cpu_limits_may_be_tiny_or_above_the_node",
    *(
        sh(
            "cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/cpu/cpu.shares",
            name,
            resources={"requests": {"cpu": "1m"}, "limits": {"cpu": limit, "memory": "0.1Gi"}},
        )
        for name, limit in {"main": "512", "small": "150m"}.items()
    ),
    shows=("main.log: 51200000", "small.log: 15000"),
    on=DOCKER,
)
one_pod(
    "a_proxy_has_one_host_port_for_tcp_and_udp",
    idle(
        ports=[
            {"containerPort": 8443, "hostPort": 18443, "protocol": protocol}
            for protocol in ("TCP", "UDP")
        ]
    ),
    until=idling & ready,
    shows="phase: Running",
    on=DOCKER,
)
one_pod(
    "a_probe_remembers_its_first_success_in_the_containers_tmp",
    idle(
        readinessProbe=probe(
            exec_action('test -e /tmp/seen || { touch /tmp/seen; exit 1; }; echo "$PASS"')
        ),
        env=env(PASS={"secretKeyRef": {"name": "secret", "key": "key"}}),
        securityContext=RESTRICTED,
        volumeMounts=[mount(path="/tmp")],
    ),
    volumes=[EMPTY],
    given=[secret(key="1")],
    securityContext=SERVICE_USER,
    until=idling & ready,
    shows="main.ready: True",
    on=DOCKER,
)


@scenario("journal: drained", on=LOCAL)
def a_pre_stop_hook_ends_the_server_through_its_pid_file(trial):
    script = f"echo $$$$ > /v/pid; trap '{record('drained')}; exit 0' USR2; {IDLE}"
    hook = {"preStop": exec_action("kill -USR2 `cat /v/pid`")}
    trial.run(sh(script, lifecycle=hook, volumeMounts=[mount()]), volumes=[EMPTY])
    trial.wait(idling & ready)
    trial.delete()
    trial.wait(gone & recorded("drained"))
    trial.note("journal", (trial.shared / "journal").read_text())


@scenario("main.log: reloaded new", "reloader.log: swapped", on=DOCKER, slow=True)
def a_reloader_sees_the_data_link_change_and_signals_the_server(trial):
    server = (
        "trap 'echo reloaded `cat /config/a`; exit 0' HUP; echo $$$$ > /v/pid; sleep 600 & wait"
    )
    reloader = (
        "old=`readlink /config/..data`; until [ -s /v/pid ]; do sleep 0.3; done; echo idle;"
        ' while [ "`readlink /config/..data`" = $old ]; do sleep 0.3; done;'
        " echo swapped; kill -HUP `cat /v/pid`"
    )
    mounts = [mount(), mount("config")]
    trial.create(config_map(a="old"))
    trial.run(
        sh(server, volumeMounts=mounts),
        sh(reloader, "reloader", volumeMounts=mounts),
        volumes=[EMPTY, CONFIG],
        shareProcessNamespace=True,
    )
    trial.wait(printed("idle", "reloader"))
    trial.patch({"data": {"a": "new"}}, "config", "configmaps")
    trial.observe(succeeded)


# The runtime of a kubelet shows another of the image's names, of its own choosing.
@scenario("pinned/main.log: ran", on=DOCKER, racy=("*.image",))
def an_image_may_have_both_a_tag_and_a_digest(trial):
    trial.run(sh("true"))
    digest = trial.wait(succeeded).container("main")["imageID"].rpartition("@")[2]
    trial.run(sh("echo ran", image=f"{images.BUSYBOX}@{digest}"), name="pinned")
    trial.observe(succeeded, "pinned")
