"""The table of what each provider does with each field of a pod."""

from types import SimpleNamespace

import pytest

from tests.support.agents import ROOT
from tests.support.space import container
from vknode.pods.fields import FIELDS, ROWS, field_warnings, parent_for
from vknode.providers.loading import find_provider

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
    if int(api.get("/version")["minor"]) >= 34:
        assert FIELDS.keys() - known == set()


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
        return bool(provider.refusal(pod))

    assert {field: refuses(spec) for field, spec in REFUSED.items()} == {
        field: FIELDS[field][name] == "refused" for field in REFUSED
    }


def test_a_field_of_a_newer_kubernetes_is_named_for_any_provider():
    probe = {"httpGet": {"port": 1, "protocol": "HTTP3"}}
    spec = {"sparkle": True, "initContainers": [container(startupProbe=probe)]}
    assert list(field_warnings({"spec": spec}, "module:Class")) == [
        ("UnknownFields", "this version of vknode does not know httpGet.protocol, sparkle")
    ]


def test_only_a_value_that_asks_for_something_is_warned_about():
    def warnings(security, scratch):
        spec = {"containers": [container(securityContext=security)], "volumes": [scratch]}
        return [message for _, message in field_warnings({"spec": spec}, "process")]

    in_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": "1Mi"}}
    assert warnings({"allowPrivilegeEscalation": True}, in_memory) == []
    assert warnings({"allowPrivilegeEscalation": False}, {"emptyDir": {"sizeLimit": "1Mi"}}) == [
        "provider process does not carry out"
        " containers.securityContext.allowPrivilegeEscalation, volumes.emptyDir.sizeLimit"
    ]
