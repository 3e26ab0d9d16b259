"""The public surface, which can only ever grow. `public_api.txt` is what has been promised."""

import dataclasses
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import yaml
from prometheus_client.metrics import MetricWrapperBase

import vknode
import vknode.testing
from tests.support.agents import ROOT
from tests.support.releases import shown
from vknode.cli.dev import DevSettings
from vknode.cli.leader import LeaderSettings
from vknode.kubelet_api.routes import Routes
from vknode.providers.loading import find_provider
from vknode.settings.sources import GO_SPELLINGS, flag
from vknode.telemetry import metrics

PROMISED = Path(__file__).with_name("public_api.txt")
CHART_VALUES = ROOT / "deploy/chart/values.yaml"
SPECIAL = {"__init__", "__aiter__", "__enter__"}


def parameters(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()
    ]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def default_of(cls, name):
    """As text, if it is a plain value."""
    value = inspect.getattr_static(cls, name, dataclasses.MISSING)
    if field := getattr(cls, "__dataclass_fields__", {}).get(name):
        value = field.default
    return f" = {value!r}" if isinstance(value, str | float | int | tuple | None) else ""


def members(cls):
    ours = (base for base in cls.__mro__ if base.__module__.startswith("vknode"))
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in names - {"model_config"}:
        made_by_hand = name in SPECIAL and not dataclasses.is_dataclass(cls)
        if made_by_hand or not name.startswith(("_", "test_")):
            value = inspect.getattr_static(cls, name, None)
            yield name + (parameters(value) if inspect.isfunction(value) else default_of(cls, name))


def python_names():
    for module in (vknode, vknode.testing):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name + (parameters(value) if inspect.isfunction(value) else "")
            if inspect.isclass(value) and value not in (vknode.Settings, vknode.MockProvider):
                yield from (f"{name}.{member}" for member in members(value))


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


def test_every_line_of_the_first_releases_promise_is_kept():
    assert set(shown("tests/public_api.txt").splitlines()) <= set(surface())


def test_the_reference_names_all_of_it():
    pages = (ROOT / "docs" / name for name in ("reference.md", "monitoring.md"))
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    words |= {word.removesuffix("_total") for word in words}
    lines = (line for line in (*python_names(), *metric_names()) if "Guards." not in line)
    names = {re.split("[. ]", re.split(r"\(| =", line)[0])[-1] for line in lines}
    assert names - words == SPECIAL


def test_the_package_is_typed():
    assert (Path(vknode.__file__).parent / "py.typed").exists()
