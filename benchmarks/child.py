"""Runs one contender once, and prints its figures as the last line."""

import json
import sys

from benchmarks.catalogue import WORKLOADS

if __name__ == "__main__":  # Some peers start their workers by importing this again.
    figures = WORKLOADS[sys.argv[1]].contenders[sys.argv[2]]()
    print("\n" + json.dumps({key: float(value) for key, value in figures.items()}))
