"""`python -m benchmarks [PATTERN ...]`: prints a Markdown table."""

import argparse
import fnmatch
from pathlib import Path

from benchmarks.catalogue import WORKLOADS
from benchmarks.harness import measure, rows
from benchmarks.solving import comparison

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=f"Workloads: {', '.join(WORKLOADS)}")
parser.add_argument("patterns", nargs="*", default=["*"], help="which workloads, as in 'ppo-*' (default: all)")
parser.add_argument("--rounds", type=int, default=3, help="how often each contender runs (default: 3)")
parser.add_argument("--only", nargs="+", default=["*"], help="which contenders, as in canter limit (default: all)")
parser.add_argument("--against", type=Path, help="another checkout of canter, with its kernel built, to run in turn")
options = parser.parse_args()


def is_wanted(contender):
    return any(fnmatch.fnmatch(contender, pattern) for pattern in options.only)


names = [name for pattern in options.patterns for name in fnmatch.filter(WORKLOADS, pattern)]
if not names:
    parser.error(f"no workload matches {' '.join(options.patterns)}")
print("| Workload | Contender | Median | Times faster | Notes |\n|---|---|--:|--:|---|")
other, results = options.against and options.against.resolve(), {}
for name in names:
    results[name] = measure(name, WORKLOADS[name], options.rounds, is_wanted, other)
    for row in rows(name, WORKLOADS[name], results[name]):
        print(f"| {' | '.join(row)} |", flush=True)
if other and is_wanted("canter"):
    print("", *comparison(results, other.name), sep="\n")
