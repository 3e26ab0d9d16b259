from urllib.parse import urlencode

import pytest

from vknode.podspec.label_selector import LabelSelector

LABELS = {"app": "web", "example.com/zone": "a", "empty": ""}


@pytest.fixture(scope="module")
def labelled(api):
    metadata = {"generateName": "labelled-", "labels": LABELS}
    created = api.create("/api/v1/namespaces/default/configmaps", {"metadata": metadata})
    return created["metadata"]["name"]


@pytest.mark.parametrize(
    "text",
    [
        *("app=web", "app==web", " app = web ", "app=db", "app!=db", "app!=web", "absent!=x"),
        *("app", "absent", "!app", "! absent", "empty=", "absent=", "empty!="),
        *("example.com/zone in (a,b)", "app in(db, x)", "app notin (web)", "absent notin (a)"),
        *("app in (web,db),!absent,empty", "app=web,example.com/zone=b", ""),
    ],
)
def test_a_selector_matches_what_it_matches_on_the_api_server(api, labelled, text):
    query = urlencode({"labelSelector": text, "fieldSelector": f"metadata.name={labelled}"})
    found = api.get(f"/api/v1/namespaces/default/configmaps?{query}")["items"]
    assert LabelSelector(text).matches(LABELS) == bool(found)


@pytest.mark.parametrize(
    "text", ["a b", "!a=b", "a in b", "a in (b", "a=b c", "=b", "a=/", "," * 5000]
)
def test_a_bad_selector_is_refused(text):
    with pytest.raises(ValueError, match=r"is not a|at most"):
        LabelSelector(text)
