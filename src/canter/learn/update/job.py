"""What goes into one call of the update, and what comes out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.learn.interface.batches import Windows
from canter.learn.update.optimizer import BAD_GRADIENT, SOUND
from canter.nets.ops import Tensor

Metrics = dict[str, float]


class ExtraLoss(NamedTuple):
    """A further term in the actor's loss, with its own minibatches. `rate` is a factor on the learning rate."""

    loss: Callable[[Any, Any], Tensor]
    windows: Windows
    weight: Tensor
    rate: Tensor


class Job(NamedTuple):
    """The arguments of one call of the update."""

    windows: Windows
    statistics: Tensor  # [1, n]
    settings: dict[str, Tensor]
    copies: dict[str, Tensor]  # For each network with a target_interval, whether to copy it to its target first.
    seed: tuple[Tensor, ...]  # Two words, if any loss draws random numbers.
    extra_losses: Sequence[ExtraLoss]


class Report(NamedTuple):
    """What one call of the update says of itself."""

    metrics: Tensor  # [metrics], each a mean over the call's gradient steps
    updates: Tensor
    faults: Tensor  # [networks], the first fault of each
    is_finite: Tensor  # Of the new parameters.


def require_finite(report: Report, policy: str, losses: Sequence[str]) -> None:
    """Raises if the update made a parameter NaN or infinite. `losses` has the name of each network's loss."""
    if report.is_finite:
        return
    cause = "Lower learning_rate, or set normalize=True if observations or rewards are very large."
    for loss, fault in zip(losses, report.faults, strict=True):
        if fault == BAD_GRADIENT:
            cause = (
                f"{loss} was finite, but its gradient was not. Look for a square root, logarithm or division at 0, "
                "also in the branch that a `where` does not take."
            )
        elif fault != SOUND:
            cause = f"{loss} was NaN or infinite. {cause}"
    raise FloatingPointError(
        f"An update made the parameters of policy {policy!r} NaN or infinite, and was not applied. {cause}"
    )


def mean_metrics(reports: Sequence[Report], names: Sequence[str]) -> Metrics:
    """The metrics of a round's calls, averaged over their gradient steps, and the number of those steps."""
    if not reports:
        return {}
    updates = [int(report.updates) for report in reports]
    table = np.array([report.metrics for report in reports], np.float64)
    means = table[0]
    if len(table) > 1:  # A network that learns only on some steps may sit out a short call, and has NaN for it.
        means = np.ma.filled(np.ma.average(np.ma.array(table, mask=np.isnan(table)), 0, updates), np.nan)
    return dict(zip(names, means.tolist(), strict=True)) | {"updates": float(sum(updates))}
