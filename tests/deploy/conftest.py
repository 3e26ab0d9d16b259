import pytest

from tests.deploy.cluster import Cluster


@pytest.fixture
def cluster(pytestconfig):
    with Cluster(pytestconfig) as cluster:
        yield cluster
