import pytest

from tests.support.cloud import Cloud


@pytest.fixture
def cloud():
    cloud = Cloud()
    yield cloud
    assert cloud.overlaps == [], "calls for one run overlapped"
