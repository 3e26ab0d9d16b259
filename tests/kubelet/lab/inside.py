"""The lab's main program: `python -m tests.kubelet.lab.inside NODE`.

It reads `job.json` from the log directory, runs those scenarios and writes `results.json`.
"""

import json
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.kubelet.lab import images, layout
from tests.kubelet.lab.cluster import Cluster
from tests.kubelet.lab.nodes import NODES
from tests.kubelet.manifests import sh
from tests.kubelet.points import succeeded
from tests.kubelet.scenario import Scenario, Stage, load_scenarios
from tests.kubelet.trial import Trial


def _preload_images(trial):
    trial.run(*(sh("true", f"c{i}", image=image) for i, image in enumerate(images.PRELOADED)))
    trial.wait(succeeded)


def _error_of(*steps):
    try:
        for step in steps:
            step()
    except AssertionError as failure:
        return str(failure) or traceback.format_exc()
    except Exception:
        return traceback.format_exc()
    return None


def _attempt(trial, scenario):
    began = time.monotonic()
    errors = [_error_of(trial.open, lambda: scenario.steps(trial)), _error_of(trial.close)]
    error = "\n".join(filter(None, errors))
    print(f"{time.monotonic() - began:5.1f}s {scenario.id} {'FAILED' if error else ''}", flush=True)
    return {"observation": trial.observation, "error": error}


def main(kind):
    began = time.monotonic()
    expectations = json.loads((layout.LOGS / "job.json").read_text())
    scenarios = [scenario for scenario in load_scenarios() if scenario.id in expectations]
    cluster = Cluster()
    node = NODES[kind](cluster)
    if kind not in ("process", "mock"):
        preload = Scenario("preload", Path(__file__), _preload_images, shows=())
        error = _attempt(Trial(cluster, node, kind, preload), preload)["error"]
        assert not error, f"the node cannot run a pod: {error}"

    def attempt(scenario):
        trial = Trial(cluster, node, kind, scenario, expectations[scenario.id])
        return scenario.id, _attempt(trial, scenario)

    results = {}
    for stage in Stage:
        print(f"{stage.name} begins at {time.monotonic() - began:.0f}s", flush=True)
        batch = [scenario for scenario in scenarios if scenario.stage is stage]
        batch.sort(key=lambda scenario: not scenario.slow)
        with ThreadPoolExecutor(1 if stage is Stage.ALONE else node.concurrency) as pool:
            results.update(pool.map(attempt, batch))
    (layout.LOGS / "results.json").write_text(json.dumps(results, indent=1))

    print(f"done at {time.monotonic() - began:.0f}s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
