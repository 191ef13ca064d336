"""`width-*`: the features beside plain training, on small and large inputs, each beside a natural limit or a peer."""

from benchmarks.width import acting, files, learning

WORKLOADS = {f"width-{name}": one for module in (acting, files, learning) for name, one in module.WORKLOADS.items()}
