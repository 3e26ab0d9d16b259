from tests.support.model.machine import explore  # noqa: F401
