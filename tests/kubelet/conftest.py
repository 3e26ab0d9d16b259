import pytest

from tests.kubelet.results import Results


def pytest_addoption(parser):
    parser.addoption(
        "--reuse-kubelet-results",
        action="store_true",
        help="save what the kubelet shows, and use it again while a scenario's files are unchanged",
    )


@pytest.fixture(scope="session")
def results(request, tmp_path_factory):
    """Those of the tests that are selected and have a `scenario` parameter."""
    calls = (item.callspec.params for item in request.session.items if hasattr(item, "callspec"))
    selected = [(call.get("provider"), call["scenario"]) for call in calls if "scenario" in call]
    reuse = request.config.getoption("reuse_kubelet_results", False)
    return Results(selected, tmp_path_factory.mktemp("labs"), reuse)
