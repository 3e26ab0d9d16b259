import pytest

from tests.support.back_end import Faults
from tests.support.model.machine import explore  # noqa: F401
from tests.support.model.world import AuditedBackEnd, Store


@pytest.fixture
def back_end():
    return AuditedBackEnd(Faults())


@pytest.fixture
def store(back_end):
    store = Store(back_end.faults)
    yield store
    assert store.violations == []
