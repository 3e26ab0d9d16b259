"""Which containers a rule with an `image` or a `run` is for."""

import pytest

from vknode.providers.mock.behaviour import PLAIN, Rule, behaviour_of, commands_of
from vknode.providers.mock.rule_index import RuleIndex


def rules(*given):
    return [Rule.model_validate(rule, context={"under_dev": True}) for rule in given]


def manifest(**annotations):
    spec = {
        "initContainers": [{"name": "init", "image": "example.com/controller:v1"}],
        "containers": [
            {"name": "manager", "image": "controller"},
            {"name": "proxy", "image": "proxy:v1"},
        ],
    }
    told = {f"mock.vknode/{key}": value for key, value in annotations.items()}
    metadata = {"namespace": "ops", "labels": {"app": "x"}, "annotations": told}
    return {"metadata": metadata, "spec": spec}


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ({"image": "controller:*"}, ["manager"]),
        ({"image": " *controller* "}, ["init", "manager"]),
        ({"image": "*", "containers": "proxy"}, ["proxy"]),
        ({"image": "*", "namespace": "other"}, []),
        ({"image": "proxy:*", "namespace": None}, ["proxy"]),
        ({"selector": "app=x"}, ["manager", "proxy"]),
    ],
)
def test_a_rule_picks_its_containers(rule, names):
    assert list(commands_of(manifest(), rules(rule | {"run": "./app"}))) == names
    crashing = rules(rule | {"crashes": 1})
    everyone = ("init", "manager", "proxy")
    told = [name for name in everyone if behaviour_of(manifest(), crashing, name) is not PLAIN]
    assert told == names


def test_a_command_is_split_as_by_a_shell_and_a_later_rule_replaces_or_ends_it():
    given = rules(
        {"image": "*", "run": "go run './my app'"},
        {"image": "proxy:*", "run": ["a b", 1]},
        {"image": "*:v1", "containers": "init", "run": None},
    )
    assert commands_of(manifest(), given) == {
        "manager": ("go", "run", "./my app"),
        "proxy": ("a b", "1"),
    }


def test_no_annotation_gives_a_command_or_moves_one():
    given = rules({"selector": "app=x", "containers": "manager", "run": "./app"})
    told = manifest(run="rm", containers="proxy")
    assert commands_of(told, given) == {"manager": ("./app",)}
    with pytest.raises(ValueError, match=r"mock\.vknode/run: only a rule"):
        behaviour_of(told, given, "proxy")


def test_pods_that_differ_in_no_label_of_any_rule_share_one_search_of_the_rules(monkeypatch):
    others = [{"selector": f"app=other-{number}"} for number in range(1000)]
    given = rules(*others, {"image": "db:*"}, {"selector": "!tier"}, {"image": "proxy:*"})
    index = RuleIndex(given)
    assert index.concerning(manifest()) == tuple(given[-2:])

    labelled = manifest()
    labelled["metadata"]["labels"]["tier"] = "web"
    assert index.concerning(labelled) == (given[-1],)

    monkeypatch.delattr(Rule, "matches")
    labelled["metadata"]["labels"]["pod-name"] = "web-7"
    assert index.concerning(labelled) == (given[-1],)
