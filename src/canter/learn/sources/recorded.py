"""Recorded steps as a source of experience."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.data.group import MASK, REWARD, SAMPLE, TERMINATED, TRUNCATED
from canter.data.layout import Leaf
from canter.datasets.steps import Steps
from canter.learn.interface.algorithm import with_settings
from canter.learn.interface.batches import Windows
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.sources.experience import Experience
from canter.learn.sources.replay import Replay, transition_bytes
from canter.learn.sources.source import RewardShaping
from canter.machine import require_memory
from canter.nets.model import Model


def as_experience(steps: Steps, model: Model) -> Experience:
    """As if the model had taken them, with the frames that it would have seen."""
    rows, inputs, following = len(steps.is_last), steps.inputs, steps.next
    if model.frames.size:
        previous = np.arange(following.max() + 1)
        previous[following] = np.arange(rows)
        inputs, _ = model.frames.stack(np, inputs, model.frames.state_at(inputs, previous))
    outputs = {SAMPLE: model.head.sample_of(steps.outputs), REWARD: steps.outputs.get(REWARD, np.zeros(rows))}
    outputs |= {TERMINATED: steps.outputs[TERMINATED], TRUNCATED: steps.is_last & ~steps.outputs[TERMINATED]}
    return Experience(inputs, following, outputs, np.zeros(rows, np.int32), np.zeros(rows, bool))


class Recorded(Replay):
    """A replay that is filled once. The user has its contents, so a checkpoint leaves them out."""

    def __init__(self, algorithm: Any, model: Model, leaves: Sequence[Leaf], device: Any, steps: Steps) -> None:
        rows = len(steps.is_last)
        require_memory(2 * rows * transition_bytes(leaves, model), f"A dataset of {rows:,} steps", "Give it fewer.")
        super().__init__(with_settings(algorithm, {"buffer_size": rows}), model, leaves, device)
        self._algorithm = algorithm
        self.add(as_experience(steps, model))

    def minibatches(self, rng: np.random.Generator, count: int) -> Windows:
        return next(self.draw(rng, with_settings(self._algorithm, {"updates": count}), RewardShaping(), ()))

    def tensors(self) -> dict[str, Any]:
        return {}


def minibatch_source(model: Model, leaves: Sequence[Leaf], device: Any, steps: Steps) -> Recorded:
    """A source for a further loss of the actor. It holds only those of the `leaves` that the actor reads."""
    read = {MASK, *(leaf.name for leaf in model.obs.leaves)}
    return Recorded(
        OfflineAlgorithm(minibatch_size=64), model, [one for one in leaves if one.name in read], device, steps
    )
