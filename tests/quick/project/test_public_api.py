"""The public surface, which can only ever grow. `public_api.txt` is what has been promised."""

from pathlib import Path
from types import SimpleNamespace

import yaml
from prometheus_client.metrics import MetricWrapperBase

import vknode
from tests.support.agents import ROOT
from tests.support.public_names import python_names
from vknode.backend.loading import find_provider
from vknode.cli.dev import DevSettings
from vknode.cli.leader import LeaderSettings
from vknode.kubelet_api.routes import Routes
from vknode.settings.sources import GO_SPELLINGS, flag
from vknode.telemetry import metrics

PROMISED = ROOT / "tests/public_api.txt"
CHART_VALUES = ROOT / "deploy/chart/values.yaml"


def metric_names():
    for metric in vars(metrics).values():
        if isinstance(metric, MetricWrapperBase):
            yield f"metric {metric._name}({', '.join(metric._labelnames)})"


def routes():
    backend = SimpleNamespace(spec=SimpleNamespace(first_node="n"))
    table = Routes(None, backend, None, None, 0).table()
    return {f"route {route.method} {route.path.rstrip('/')}" for route in table}


def surface():
    yield from (*python_names(), *metric_names(), *routes(), *GO_SPELLINGS)
    yield from map(flag, DevSettings.model_fields | LeaderSettings.model_fields)
    yield from (f"chart value {name}" for name in yaml.safe_load(CHART_VALUES.read_text()))
    for provider in ("mock", "process", "docker", "cluster", "slurm"):
        fields = find_provider(provider).Config.model_fields
        yield from (f"{provider} config {field.alias or name}" for name, field in fields.items())


def test_the_surface_is_what_was_promised():
    assert sorted(surface()) == PROMISED.read_text().splitlines()


def test_the_package_is_typed():
    assert (Path(vknode.__file__).parent / "py.typed").exists()
