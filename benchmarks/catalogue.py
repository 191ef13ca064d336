"""Every workload, by name."""

from benchmarks import (
    collecting,
    diagnosis,
    footprint,
    games,
    guided,
    learning,
    observations,
    own_networks,
    populations,
    scaling,
    solving,
    starting,
    stepping,
    studies,
    suite,
    teams,
    training,
    units,
    width,
)
from benchmarks.applied import suite as applied

MODULES = (
    solving,
    stepping,
    collecting,
    training,
    starting,
    observations,
    own_networks,
    populations,
    teams,
    studies,
    diagnosis,
    scaling,
    footprint,
    guided,
    games,
    learning,
    suite,
    applied,
    units,
    width,
)
WORKLOADS = {name: workload for module in MODULES for name, workload in module.WORKLOADS.items()}
