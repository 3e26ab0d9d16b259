"""`make bench`: vknode beside the floor, and beside any peers, on a real control plane."""

import argparse
import asyncio
import statistics
import sys
from collections import defaultdict

from tests.benchmarks.arena import kind_of
from tests.benchmarks.workloads import COMPARED, OURS_ALONE


def main():
    known = {workload.__name__: workload for workload in COMPARED + OURS_ALONE}
    parser = argparse.ArgumentParser(prog="make bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=known, help="a workload; else all")
    parser.add_argument(
        "--rounds", type=int, default=3, help="of the floor and vknode; a peer has one"
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        help="a kwok or virtual-kubelet program, with any flags of its own",
    )
    given = parser.parse_args()
    contestants, figures = ["floor", "vknode", *given.peer], defaultdict(lambda: defaultdict(list))
    for workload in map(known.get, given.only or known):
        turns = contestants[:2] * given.rounds + given.peer
        for contestant in turns if workload in COMPARED else ["vknode"]:
            for name, value in asyncio.run(workload(contestant)).items():
                figures[name][contestant].append(value)
                print(f"{kind_of(contestant)}: {name}: {value:.2f}", file=sys.stderr, flush=True)

    print("| Median (ratio to the floor) |", " | ".join(map(kind_of, contestants)), "|")
    print("|---" * (1 + len(contestants)) + "|")
    for name, runs in figures.items():
        medians = {who: statistics.median(values) for who, values in runs.items()}
        print(f"| {name} |", " | ".join(_cell(medians, who) for who in contestants), "|")


def _cell(medians, who):
    if who not in medians:
        return ""
    ratio = (
        f" ({medians[who] / medians['floor']:.2f})" if who != "floor" and "floor" in medians else ""
    )
    return f"{medians[who]:.4g}{ratio}"


main()
