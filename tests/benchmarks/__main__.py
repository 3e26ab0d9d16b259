"""`make bench`: vknode beside the floor and its peers, taking turns on fresh control planes."""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict
from functools import partial

from tests.benchmarks import (
    containers,
    growth,
    relay,
    sandbox,
    scale,
    slurm,
    start,
    work,
    workloads,
)
from tests.benchmarks.arena import LAST_RELEASE, kind_of


def main():
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", action="append", metavar="WORKLOAD", help="repeatable; else all")
    parser.add_argument("--rounds", type=int, default=3, help="of each comparison")
    parser.add_argument("--scale-nodes", type=int, default=5000, help="each with two pods")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        help="a kwok or virtual-kubelet program, with any flags of its own",
    )
    given = parser.parse_args()
    known = {  # each with those that vknode is compared to
        "slurm_jobs": (slurm.slurm_jobs, ["floor"]),  # first, to notice a missing Slurm at once
        "slurm_forward": (slurm.slurm_forward, [LAST_RELEASE]),
        "slurm_relay": (relay.slurm_relay, [relay.SSH]),
        "containers": (containers.containers, ["kubelet", "floor"]),
        "calls": (work.calls, [LAST_RELEASE]),
        "fleet": (workloads.fleet, [*given.peer, "floor"]),
        "pods": (workloads.pods, [*given.peer, "floor"]),
        "start": (start.start, [*start.kwokctls(given.peer), start.KIND]),
        "growth": (growth.growth, []),
        "logs": (growth.logs, []),
        "processes": (workloads.processes, []),
        "sandbox": (sandbox.sandbox, []),
        "slurm_queue": (slurm.slurm_queue, []),
        "flood": (workloads.flood, []),
        "churn": (workloads.churn, []),
        "scale": (partial(scale.scale, most_nodes=given.scale_nodes), []),
    }
    if unknown := set(given.only or ()) - known.keys():
        parser.error(f"no workload {', '.join(unknown)}: choose from {', '.join(known)}")
    for name in given.only or known:
        workload, others = known[name]
        contestants = ["vknode", *others]
        _print_table(name, contestants, _run(workload, contestants, given.rounds if others else 1))


def _run(workload, contestants, rounds):
    """Each round begins with another contestant. A figure of None is a run that took too long."""
    figures = defaultdict(lambda: defaultdict(list))
    for at in (number % len(contestants) for number in range(rounds)):
        for contestant in contestants[at:] + contestants[:at]:
            for name, value in asyncio.run(workload(contestant)).items():
                figures[name][contestant].append(float("inf") if value is None else value)
                shown = figures[name][contestant][-1]
                print(f"{kind_of(contestant)}: {name}: {shown:.2f}", file=sys.stderr, flush=True)
    return figures


def _print_table(title, contestants, figures):
    others = [f"{kind_of(other)} | ratio" for other in contestants[1:]]
    print(f"\n| {title}: median (range) |", " | ".join(["vknode", *others]), "|")
    print("|---" * (2 * len(contestants)) + "|")
    for name, runs in figures.items():
        cells = [_cell(runs["vknode"])]
        for theirs in map(runs.get, contestants[1:]):
            ratio = theirs and statistics.median(runs["vknode"]) / statistics.median(theirs)
            cells += [_cell(theirs), f"{ratio:.2f}"] if theirs else ["", ""]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def _cell(values):
    spread = f" ({min(values):.3g} to {max(values):.3g})" if values[1:] else ""
    return f"{statistics.median(values):.5g}{spread}"


main()
