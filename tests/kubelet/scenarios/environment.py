"""Variables, their sources, and their expansion in a command."""

from tests.kubelet.lab import images
from tests.kubelet.manifests import config_map, encoded, env, field, resource, secret, sh
from tests.kubelet.points import succeeded, waiting
from tests.kubelet.scenario import DOCKER, one_pod, scenario

SHOW = "env | grep ^X_ | sort"
HELD = waiting("CreateContainerConfigError")
MIXED = resource("ConfigMap", "config", data={"X_TEXT": "a"}, binaryData={"X_BLOB": encoded("b")})


def key(kind, name, key, **fields):
    return {f"{kind}KeyRef": {"name": name, "key": key, **fields}}


def resource_field(name, **fields):
    return {"resourceFieldRef": {"resource": name, **fields}}


def service(name, **spec):
    return resource("Service", name, spec={"ports": [{"name": "web", "port": 80}], **spec})


one_pod(
    "literal_values_arrive_unchanged",
    sh(SHOW, env=env(X_EMPTY="", X_QUOTES="a \"b\" 'c' \\d", X_UNICODE="é☃", X_EQUALS="a=b")),
    shows=("X_EMPTY=\n", "X_UNICODE=é☃"),
)
one_pod(
    "the_last_duplicate_wins",
    sh(SHOW, env=[*env(X_A="first"), *env(X_A="second")]),
    shows="X_A=second",
)
one_pod(
    "references_expand_only_to_earlier_variables",
    sh(SHOW, env=env(X_A="$(X_B)", X_B="b", X_C="$(X_B)-$$(X_B)-$(X_NONE)-$(X_B", X_D="$(X_A)")),
    shows=("X_A=$(X_B)", "X_C=b-$(X_B)-$(X_NONE)-$(X_B"),
)
one_pod(
    "command_and_args_expand_variables",
    {
        "name": "main",
        "image": images.BUSYBOX,
        "command": ["echo", "$(WORD)"],
        "args": ["$$(WORD)", "$(NONE)", "$(WORD)$(WORD)"],
        "env": env(WORD="w"),
    },
    shows="main.log: w $(WORD) $(NONE) ww",
)
one_pod(
    "keys_come_from_config_maps_and_secrets",
    sh(
        SHOW,
        env=env(
            X_CONFIG=key("configMap", "config", "a"),
            X_SECRET=key("secret", "secret", "b"),
            X_NO_KEY=key("configMap", "config", "absent", optional=True),
            X_NO_SECRET=key("secret", "absent", "b", optional=True),
        ),
    ),
    given=[config_map(a="$(X_SECRET)"), secret(b="hidden")],
    shows=("X_CONFIG=$(X_SECRET)", "X_SECRET=hidden"),
)
one_pod(
    "whole_sources_apply_in_order_with_a_prefix",
    sh(
        SHOW,
        envFrom=[
            {"configMapRef": {"name": "config"}, "prefix": "X_"},
            {"secretRef": {"name": "secret"}, "prefix": "X_"},
            {"secretRef": {"name": "absent", "optional": True}},
        ],
        env=env(X_C="literal"),
    ),
    given=[config_map(A="config", B="config", C="config"), secret(B="secret")],
    shows=("X_A=config", "X_B=secret", "X_C=literal"),
)
one_pod(
    "unusual_names_are_allowed",
    {
        "name": "main",
        "image": images.BUSYBOX,
        "command": ["busybox", "awk", 'BEGIN { print ENVIRON["1.a-b"], ENVIRON["x y"] }'],
        "envFrom": [{"configMapRef": {"name": "config"}}],
        "env": env(**{"x y": "two"}),
    },
    given=[config_map(**{"1.a-b": "one"})],
    shows="main.log: one two",
)
one_pod(
    "binary_data_gives_no_variables",
    sh(SHOW, envFrom=[{"configMapRef": {"name": "config"}}]),
    given=[MIXED],
    shows="main.log: X_TEXT=a",
)
one_pod(
    "a_key_of_binary_data_is_missing",
    sh(SHOW, env=env(X_BLOB=key("configMap", "config", "X_BLOB"))),
    given=[MIXED],
    until=HELD,
    shows="event.Failed: Warning",
)


@scenario("held/main.state: waiting CreateContainerConfigError", "X_A=late", slow=True)
def a_missing_secret_holds_the_container_until_it_exists(trial):
    trial.run(sh(SHOW, env=env(X_A=key("secret", "secret", "a"))))
    trial.observe(HELD, label="held")
    trial.create(secret(a="late"))
    trial.observe(succeeded)


one_pod(
    "the_downward_api_gives_the_pods_fields",
    sh(
        SHOW,
        env=env(
            X_NAME=field("metadata.name"),
            X_SPACE=field("metadata.namespace"),
            X_UID=field("metadata.uid"),
            X_LABEL=field("metadata.labels['tier']"),
            X_NOTE=field("metadata.annotations['note']"),
            X_UNSET=field("metadata.labels['unset']"),
            X_NODE=field("spec.nodeName"),
            X_ACCOUNT=field("spec.serviceAccountName"),
            X_HOST_IP=field("status.hostIP"),
            X_HOST_IPS=field("status.hostIPs"),
        ),
    ),
    metadata={"labels": {"tier": "web"}, "annotations": {"note": "a b"}},
    shows=("X_UID=UID", "X_HOST_IP=NODE_IP", "X_LABEL=web"),
)
one_pod(
    "the_downward_api_gives_the_pods_address",
    sh(
        f'{SHOW}; ip address show eth0 | grep -c "inet $X_IP/"',
        env=env(X_IP=field("status.podIP"), X_IPS=field("status.podIPs")),
    ),
    shows=("X_IP=POD_IP", "X_IPS=POD_IP"),
    on=DOCKER,
)
one_pod(
    "the_downward_api_rounds_resources_up",
    sh(
        SHOW,
        resources={
            "requests": {"cpu": "10m", "memory": "33M"},
            "limits": {"cpu": "1500m", "memory": "128Mi"},
        },
        env=env(
            X_CPU=resource_field("limits.cpu"),
            X_MILLI=resource_field("requests.cpu", divisor="1m"),
            X_BYTES=resource_field("limits.memory"),
            X_MEBI=resource_field("requests.memory", divisor="1Mi"),
            X_DISK=resource_field("requests.ephemeral-storage"),
        ),
    ),
    shows=("X_CPU=2", "X_MEBI=32"),
)
one_pod(
    "an_unset_limit_reads_as_the_nodes",
    sh(
        'test "$CPU" = `grep -c ^processor /proc/cpuinfo`; echo all',
        env=env(CPU=resource_field("limits.cpu")),
    ),
    shows="main.log: all",
)


def show_service_variables(trial, **spec):
    """The node learns of Services by a watch, so a first pod waits until it has."""
    trial.create(service("x-none", clusterIP="None"), service("x-web"))
    address = trial.space.get("services", "x-web")["spec"]["clusterIP"]
    trial.run(sh("test $X_WEB_PORT"), name="first", restartPolicy="OnFailure")
    trial.wait(succeeded, "first")
    trial.run(sh(f"env | grep -E '^(X_|KUBERNETES_)' | sed s/{address}/ADDRESS/ | sort"), **spec)
    trial.observe(succeeded)


@scenario("X_WEB_PORT_80_TCP=tcp://ADDRESS:80", "KUBERNETES_SERVICE_HOST=10.96.0.1")
def services_give_variables(trial):
    show_service_variables(trial)


@scenario("KUBERNETES_SERVICE_HOST=10.96.0.1")
def service_links_can_be_turned_off(trial):
    show_service_variables(trial, enableServiceLinks=False)


one_pod(
    "home_and_hostname_are_set",
    sh("echo $HOME $HOSTNAME"),
    sh("echo $HOME", "other", securityContext={"runAsUser": 1000}),
    shows=("main.log: /root pod", "other.log: /home/app"),
    on=DOCKER,
)
