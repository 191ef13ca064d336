"""How XLA should compile an update for a CPU, which depends on how much work the update is."""

from typing import Any, NamedTuple

from canter.learn.backend.deferred import jax

# In multiplications of one minibatch's forward pass.
_WORK_FOR_TWO, _TINY_WORK, SMALL_WORK = 1 << 21, 1 << 22, 1 << 28


class Work(NamedTuple):
    """What one gradient step of an update consists of.

    Attributes:
        multiplications: In one minibatch's forward pass through the actor. Infinite, if that is not known.
        networks: How many learn, each from a loss of its own.
        is_plain: Whether they are just dense layers, with tanh or ReLU.
    """

    multiplications: float
    networks: int = 1
    is_plain: bool = False


def cpu_options(work: Work) -> dict[str, Any]:
    """XLA spreads all that it can over the cores, though for small arrays waking them costs more than it saves."""
    size, release = work.multiplications, jax.__version_info__[:2]
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}  # Without AVX-512, this changes nothing.
    # Elementwise operations are then not split. Products are, and separate networks run abreast.
    skipped = ["cpu-parallel-task-assigner"] if size < SMALL_WORK else []
    if size < _TINY_WORK and jax.__version_info__ >= (0, 9, 2):  # One operation follows another. Older ones lack this.
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    is_known = (0, 10) <= release <= (0, 12)  # The other options are experimental, and XLA refuses any it has dropped.
    if is_known:
        skipped.append("cse_barrier_expander")  # It drops the barriers of `Ops.stored` before they have had any effect.
    is_simple = is_known and work.is_plain and size < SMALL_WORK
    if is_simple:
        # XLA's library takes long sums, and to take the short ones as trees would be a quarter more kernels to compile.
        skipped.append("tree_reduction_rewriter")
        options |= {"xla_backend_optimization_level": 1, "xla_cpu_parallel_codegen_split_count": 4}  # No slower.
    options["xla_disable_hlo_passes"] = ",".join(skipped)
    if is_simple and release == (0, 10) and work.networks > 1 and size >= _WORK_FOR_TWO:  # Later ones gain nothing.
        # Eigen then takes the products. Unlike the usual library, it puts those of several networks on several cores.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
        options.pop("xla_cpu_scheduler_type", None)
    return options
