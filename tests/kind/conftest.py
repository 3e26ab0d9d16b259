"""One machine serves the whole tier, and so does its cluster until a test deletes that."""

import pytest

from tests.kind.lab.machine import new_machine
from tests.support.lab import kernel
from tests.support.releases import SECOND, checkout_of

_DIAGNOSES = (
    "kubectl get nodes,pods --all-namespaces --output=wide",
    "kubectl get events --all-namespaces --field-selector=type=Warning",
    "kubectl logs --namespace=vknode --selector=app.kubernetes.io/name=vknode --prefix --tail=40",
)


@pytest.fixture(scope="session")
def kernel_settings_before():
    return kernel.current_settings()


@pytest.fixture(scope="session")
def machine(tmp_path_factory, kernel_settings_before):
    with new_machine(tmp_path_factory.mktemp("lab"), [checkout_of(SECOND)]) as machine:
        yield machine


@pytest.fixture
def diagnosis(request, machine):
    """Prints the state of the cluster after a test that has failed."""
    failed_before = request.session.testsfailed
    yield
    if request.session.testsfailed > failed_before:
        for command in _DIAGNOSES:
            print(machine.sh_on_kind(f"{command} 2>&1 || true"))
