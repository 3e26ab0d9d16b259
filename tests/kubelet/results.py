"""Runs each lab once, with the scenarios that the selected tests need."""

import hashlib
import json
import sys
from functools import cached_property
from pathlib import Path

from tests.kubelet.differences import expected_of
from tests.kubelet.lab import images, programs
from tests.kubelet.lab.supervisor import exclusive, supervised
from tests.kubelet.observation import render
from tests.support import slurm
from tests.support.tools import CACHE

_LAB_TIMEOUT = 1200
_SAVED = CACHE / "kubelet-results"
_HERE = Path(__file__).parent
_HARNESS = ("lab/*.py", "manifests.py", "observation.py", "points.py", "scenario.py", "trial.py")


class Results:
    """A result has the keys `observation` and `error`."""

    def __init__(self, selected, log_root, reuse):
        self._selected, self._log_root, self._reuse = selected, log_root, reuse
        self._by_provider = {}

    def logs(self, node):
        return self._log_root / node

    def of_kubelet(self, scenario):
        return self._kubelet[scenario.id]

    def of_provider(self, provider, scenario):
        if provider not in self._by_provider:
            job = {
                other.id: expected_of(provider, other, self.of_kubelet(other)["observation"])
                for node, other in self._selected
                if node == provider
            }
            self._by_provider[provider] = self._run_lab(provider, job)
        return self._by_provider[provider][scenario.id]

    @cached_property
    def _kubelet(self):
        scenarios = {scenario.id: scenario for _, scenario in self._selected}
        results = {
            scenario.id: json.loads(saved.read_text())
            for scenario in scenarios.values()
            if self._reuse and (saved := _saved_path(scenario)).exists()
        }
        if missing := [name for name in scenarios if name not in results]:
            paths = {name: _saved_path(scenarios[name]) for name in missing}
            for name in missing:
                if scenarios[name].prepare:
                    scenarios[name].prepare()
            results |= self._run_lab("kubelet", dict.fromkeys(missing))
            for name, path in paths.items():
                if self._reuse and scenarios[name].on and not flaws(scenarios[name], results[name]):
                    _SAVED.mkdir(exist_ok=True)
                    path.write_text(json.dumps(results[name]))
        return results

    def _run_lab(self, node, job):
        programs.prepare()
        images.catalogue()
        if node == "slurm":
            slurm.prepare()
        logs = self.logs(node)
        logs.mkdir(exist_ok=True)
        (logs / "job.json").write_text(json.dumps(job))
        command = [sys.executable, "-m", "tests.kubelet.lab.inside", node]
        with exclusive() as lock, supervised(command, logs, lock) as supervisor:
            supervisor.wait(_LAB_TIMEOUT)
        if supervisor.returncode:
            error = f"the {node} lab failed:\n{(logs / 'lab.log').read_text()[-3000:]}"
            return {name: {"observation": {}, "error": error} for name in job}
        return json.loads((logs / "results.json").read_text())


def flaws(scenario, result):
    """Why the kubelet's result cannot serve as the reference, if so."""
    text = "\n".join(render(result["observation"])) + "\n"
    missing = [f"it does not show {piece!r}" for piece in scenario.shows if piece not in text]
    return [result["error"]] if result["error"] else missing


def _saved_path(scenario):
    files = [scenario.source, *(path for name in _HARNESS for path in sorted(_HERE.glob(name)))]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    return _SAVED / f"{scenario.id}-{key}.json"
