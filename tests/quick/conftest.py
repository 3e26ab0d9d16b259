"""`make test` runs this folder. It needs only Python and make."""

import pytest

from tests.support.host import checked_host


@pytest.fixture(params=["process"])
def host(request):
    """Yield the node on which this tier runs the tests of `tests.shared`."""
    yield from checked_host(request)
