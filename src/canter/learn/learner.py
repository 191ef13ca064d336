"""What runs an algorithm for one model, and what is kept for each policy that it trains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np

from canter.data.ragged import Array
from canter.errors import UsageError
from canter.learn.algorithm import Algorithm, traced_settings
from canter.learn.compiled import State
from canter.learn.experience import Experience
from canter.learn.optimizer import Optimizer
from canter.learn.replay import Replay
from canter.machine import require_memory
from canter.nets.model import Model
from canter.nets.ops import Params, Tensor


@dataclass
class TrainState:
    """One policy as it learns. This is the one owner of its weights: all else has copies.

    Attributes:
        arrays: What the compiled update replaces: parameters, optimiser and target. They never change in place,
            and after the first update they are on the device.
        statistics: The parameters that normalise observations, which follow `moments`.
        transitions: How many it has been given to learn from.
        explored: Once it has learnt off-policy, the furthest that its schedule of exploration has run.
        frozen_at: If it is frozen, how far the schedules had run then.
    """

    arrays: State
    statistics: Params
    rng: np.random.Generator
    moments: dict[str, Array] = field(default_factory=dict)
    transitions: int = 0
    explored: float | None = None
    frozen_at: float | None = None
    replay: Replay | None = None

    @property
    def frozen(self) -> bool:
        return self.frozen_at is not None

    def note_gap(self) -> None:
        if self.replay is not None:
            self.replay.note_gap()


class Report(NamedTuple):
    """What one call of the compiled update says of itself."""

    metrics: Tensor  # [metrics], each a mean over the call's gradient steps
    updates: Tensor
    faults: Tensor  # [optimizers], the first fault of each
    is_finite: Tensor  # Of the new parameters.


class Learner(Protocol):
    """Makes minibatches for an algorithm, and runs its losses in one compiled loop.

    Attributes:
        metrics: The names of the numbers in a report.
        optimizers: Each network's, by what its loss is called in messages.
    """

    metrics: list[str]
    optimizers: dict[str, Optimizer]

    def init(self, rng: np.random.Generator) -> TrainState:
        """A new policy."""

    def acting_params(self, state: TrainState, progress: float) -> Params:
        """At least all of the model's parameters, but for the statistics. `progress` runs from 0 to 1."""

    def needs_acting_statistics(self, state: TrainState) -> bool:
        """Whether the update must normalise observations just as acting did."""

    def jobs(
        self, state: TrainState, experience: Experience, scale_rewards: Callable[[Array], Array], progress: float
    ) -> Iterator[Any]:
        """Takes in new experience on the host, and gives the data for each call of `update`."""

    def update(self, arrays: State, job: Any) -> tuple[State, Report]:
        """A pure JAX function. It must ignore zeros added along the first axis of any array in `job`."""

    def new_replay(self, stored: Any = None) -> Replay | None:
        """A replay, if the algorithm keeps one: empty, or with the `stored` tensors."""

    def require_room(self, learning: Sequence[TrainState]) -> None:
        """Raises if what those policies will keep could outgrow the machine's memory."""


def scheduled(algorithm: Algorithm, progress: float) -> dict[str, Any]:
    """`traced_settings`, as arguments of the compiled update."""
    return {name: np.float32(value) for name, value in traced_settings(algorithm, progress).items()}


def split_loss(
    result: Any, who: str, rows: int, mean: Callable[[Tensor], Tensor] = jnp.mean
) -> tuple[Tensor, dict[str, Tensor]]:
    """What a loss has returned, checked: a scalar, and a scalar for each metric."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        came = f"{loss.dtype} of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise UsageError(f"{who} must return a scalar, or a scalar and a dict of metrics, not {came}. Take its mean.")
    if not isinstance(metrics, Mapping):
        raise UsageError(f"{who} must return its metrics as a dict, not as a {type(metrics).__name__}.")
    for name, metric in metrics.items():
        if jnp.shape(metric) not in ((), (rows,)):
            raise UsageError(f"{who} must give {name!r} as a scalar or one number a row, not {jnp.shape(metric)}.")
    as_floats = {name: jnp.asarray(metric, jnp.float32) for name, metric in metrics.items()}
    return loss, {name: mean(metric) if metric.ndim else metric for name, metric in as_floats.items()}


def as_vector(metrics: Mapping[str, Tensor], names: Sequence[str]) -> Tensor:
    return jnp.stack([metrics[name] for name in names]) if names else jnp.zeros(0)


def require_room_for_minibatch(model: Model, rows: int) -> None:
    hidden = max(sum(model.network.hidden), sum(model.network.for_critic().hidden))
    widths = model.features.size + 8 * model.network.memory + hidden
    # Each layer's input, output and gradient, in an actor and a critic.
    require_memory(24 * rows * widths, f"A minibatch of {rows:,}", "Lower minibatch_size, or the sizes in hidden.")
