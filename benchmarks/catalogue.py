"""Every workload, by name."""

from benchmarks import (
    collecting,
    diagnosis,
    footprint,
    learning,
    observations,
    populations,
    scaling,
    stepping,
    training,
)

WORKLOADS = {
    name: workload
    for module in (stepping, collecting, training, observations, populations, diagnosis, scaling, footprint, learning)
    for name, workload in module.WORKLOADS.items()
}
