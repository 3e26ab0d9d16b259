"""The built-in providers and the manual's examples pass the conformance suite."""

import pytest

from tests.support.engines import BUSYBOX
from vknode.providers.docker import DockerProvider
from vknode.testing import Conformance


class TestDocker(Conformance):
    provider, server_command = DockerProvider, "httpd -f -p 127.0.0.1:{port}"

    @pytest.fixture(autouse=True)
    def _engine(self, engine):
        self.image, self.config = BUSYBOX, engine.config
