"""The conformance test of `farm.py`. Run `python -m pytest -rs` in this directory."""

import pytest
from fake_farm import FakeFarm
from farm import Farm

from vknode.testing import Conformance


class TestFarm(Conformance):
    provider = Farm

    @pytest.fixture(autouse=True)
    def serve(self, tmp_path):
        (tmp_path / "token").write_text("secret\n")
        with FakeFarm("secret", lag=0.5) as self.farm:
            self.config = {"url": self.farm.url, "tokenFile": tmp_path / "token"}
            yield

    def hold_queue(self):
        return self.farm.meanwhile("is_holding")

    def cut_off(self):
        return self.farm.meanwhile("is_down")
