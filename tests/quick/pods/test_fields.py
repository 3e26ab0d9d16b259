"""The table of what each provider does with each field of a pod."""

from types import SimpleNamespace

import pytest
from kubernetes_asyncio.client import models

from tests.support.agents import ROOT
from tests.support.space import container
from vknode.backend.loading import find_provider
from vknode.pods.fields import FIELDS, ROWS, field_warnings, parent_for

PROVIDERS = ("mock", "process", "docker", "cluster", "slurm")


def fields_in(schemas, name, parent):
    for field, schema in schemas[name]["properties"].items():
        yield parent, field
        if path := parent_for(parent, field):
            schema = schema.get("items", schema)
            reference = schema.get("allOf", [schema])[0]["$ref"]
            yield from fields_in(schemas, reference.rpartition("/")[2], path)


def test_the_table_has_every_field_that_the_api_server_knows(api):
    schemas = api.get("/openapi/v3/api/v1")["components"]["schemas"]
    known = set(fields_in(schemas, "io.k8s.api.core.v1.PodSpec", ""))
    assert len(known) > 150
    assert known - FIELDS.keys() == set()


def test_the_table_has_just_the_fields_of_kubernetes_1_37_and_descends_to_all_that_count():
    found = set()
    whole = set()

    def descend(model, parent):
        for attribute, kind in model.openapi_types.items():
            field = model.attribute_map[attribute]
            found.add((parent, field))
            inner = getattr(models, kind.removeprefix("list[").removesuffix("]"), None)
            path = parent_for(parent, field)
            if inner and path:
                descend(inner, path)
            elif inner and "yes" in (FIELDS[parent, field][name] for name in PROVIDERS):
                whole.add(field)

    descend(models.V1PodSpec, "")
    assert found == FIELDS.keys()
    # These are for the scheduler or a controller, or are handed on as they are.
    assert whole == {"affinity", "ephemeral", "image", "labelSelector", "nfs", "windowsOptions"}


def test_a_new_field_deep_in_a_pod_is_not_ignored_in_silence():
    probe = {"grpc": {"port": 1, "mode": "TLS"}}
    volume = {"name": "v", "secret": {"items": [{"key": "k", "path": "p", "user": 0}]}}
    spec = {"containers": [container(readinessProbe=probe)], "volumes": [volume]}
    assert list(field_warnings({"spec": spec}, "docker")) == [
        ("FieldsIgnored", "provider docker does not carry out items.user, probe.grpc.mode")
    ]


def test_each_field_has_one_row_with_one_of_four_words_for_each_provider():
    assert len(FIELDS) == sum(len(row["fields"].split()) for row in ROWS)
    cells = {row[provider] for row in ROWS for provider in PROVIDERS}
    assert cells == {"yes", "refused", "warned", "irrelevant"}


def test_the_docs_show_the_table():
    def line(row):
        fields = ", ".join(f"`{field}`" for field in row["fields"].split())
        cells = [f"`{row['parent'] or 'spec'}`", fields, *(row[name] for name in PROVIDERS)]
        return f"| {' | '.join(cells)} |"

    lines = (ROOT / "docs/pod-fields.md").read_text().splitlines()
    assert [text for text in lines if text.startswith("| `")] == list(map(line, ROWS))


@pytest.mark.parametrize("provider", PROVIDERS[1:])
def test_the_kinds_of_volume_are_those_that_the_provider_declares(provider):
    rows = {field: row for (parent, field), row in FIELDS.items() if parent == "volumes"}
    mounted = {field for field, row in rows.items() if row[provider] == "yes"}
    assert mounted - {"name"} == set(find_provider(provider).volume_kinds)


def _security(**fields):
    return {"containers": [container(command=["true"], securityContext=fields)]}


REFUSED = {
    ("", "hostUsers"): {"hostUsers": False},
    ("", "runtimeClassName"): {"runtimeClassName": "x"},
    ("", "resourceClaims"): {"resourceClaims": [{"name": "x"}]},
    ("containers.resources", "claims"): {"resourceClaims": [{"name": "x"}]},  # which they name
    ("securityContext", "seLinuxOptions"): {"securityContext": {"seLinuxOptions": {"level": "s0"}}},
    ("securityContext", "sysctls"): {
        "securityContext": {"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "1"}]}
    },
    ("containers", "volumeDevices"): {
        "containers": [container(command=["true"], volumeDevices=[{"name": "x"}])]
    },
    ("containers.securityContext", "procMount"): _security(procMount="Unmasked"),
    ("containers.securityContext", "seLinuxOptions"): _security(seLinuxOptions={"level": "s0"}),
}


@pytest.mark.parametrize("name", PROVIDERS[1:])
def test_a_provider_refuses_the_fields_that_the_table_says_and_no_others(name):
    cls = find_provider(name)
    config = cls.Config.model_construct(work_dir="/work")
    provider = cls(SimpleNamespace(config=config, owner="o", node_names=["n"]))

    def refuses(spec):
        pod = {"metadata": {"namespace": "default"}, "spec": _security() | spec}
        return bool(provider._why_refused(pod))

    assert {field: refuses(spec) for field, spec in REFUSED.items()} == {
        field: FIELDS[field][name] == "refused" for field in REFUSED
    }


@pytest.mark.parametrize("name", ["process", "slurm"])
def test_the_selinux_level_that_openshift_gives_every_pod_is_no_reason_to_refuse(name):
    cls = find_provider(name)
    config = cls.Config.model_construct(work_dir="/work")
    provider = cls(SimpleNamespace(config=config, owner="o", node_names=["n"]))
    level = {"seLinuxOptions": {"level": "s0:c26,c5"}}
    spec = _security(**level) | {"securityContext": level}
    assert provider._why_refused({"metadata": {"namespace": "default"}, "spec": spec}) is None
    assert [reason for reason, _ in field_warnings({"spec": spec}, name)] == ["FieldsIgnored"]
    level["seLinuxOptions"]["type"] = "container_t"
    assert "seLinuxOptions" in provider._why_refused(
        {"metadata": {"namespace": "default"}, "spec": spec}
    )


def test_a_field_of_a_newer_kubernetes_is_named_for_any_provider():
    probe = {"httpGet": {"port": 1, "quic": True}}
    spec = {"sparkle": True, "initContainers": [container(startupProbe=probe)]}
    assert list(field_warnings({"spec": spec}, "module:Class")) == [
        ("UnknownFields", "this version of vknode does not know httpGet.quic, sparkle")
    ]


def test_only_a_value_that_asks_for_something_is_warned_about():
    def warnings(security, scratch):
        spec = {"containers": [container(securityContext=security)], "volumes": [scratch]}
        return [message for _, message in field_warnings({"spec": spec}, "slurm")]

    in_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}
    assert warnings({"allowPrivilegeEscalation": True}, in_memory) == []
    assert warnings({"allowPrivilegeEscalation": False}, {"emptyDir": {"sizeLimit": "1Mi"}}) == [
        "provider slurm does not carry out containers.securityContext.allowPrivilegeEscalation"
    ]


@pytest.mark.parametrize(
    ("resource", "warned"), [("cpu", True), ("memory", False), ("ephemeral-storage", False)]
)
def test_process_warns_only_about_the_limits_that_it_does_not_enforce(resource, warned):
    spec = {"containers": [container(resources={"limits": {resource: "1"}})]}
    assert bool(list(field_warnings({"spec": spec}, "process"))) == warned
