"""Whether an env's past predicts what its present does not, and how far back the policy must see.

Ridge regressions predict each step's reward and the change in its observation. The first reads the present observation
and the action. Each other one also reads some of the past, and its gain is the share of a target's variance that it
explains and the first does not, on steps that neither was fitted to.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.group import MASK_KEY, REWARD, Group, choice_counts
from canter.data.layout import Dense, Layout, Leaf
from canter.data.ragged import Array
from canter.datasets.steps import Steps
from canter.machine import one_blas_thread
from canter.nets.network import Network
from canter.nets.readers.features import select
from canter.store.run import Run

LEAST_STEPS = 768
_MOST_NUMBERS = 64  # In an observation, one-hot. More would need more steps than a run should spend on this.
_MEMORY = 64

_ROUNDING = float(np.finfo(np.float32).eps)
_FRAMES = (4, 8, 16)
_MOST_ROWS, _MOST_COLUMNS, _RANDOM_FEATURES = 4096, 256, 96
_FOLDS, _STRETCH, _RIDGE = 4, 32, 1.0
_LEAST_GAIN, _LEAST_CUT, _LEAST_ERRORS = 0.3, 0.6, 4.0


class Need(NamedTuple):
    """What the past is good for.

    Attributes:
        frames: The fewest that give most of the gain, or None if it lies further back than frames reach.
        gain: From 0 to 1.
        target: What it is a share of, in words.
    """

    frames: int | None
    gain: float
    target: str


def is_unset(network: Network | None) -> bool:
    return network is None or (network.memory is None and network.frames is None)


def leaves_read(run: Run, group: Group) -> list[Leaf]:
    """The fields of the observation that the actor will read."""
    hidden = {*run.critic_keys, *([MASK_KEY] if group.mask_source == "observation" and run.obs_keys is None else [])}
    leaves = Layout(select(group.obs.space, run.obs_keys), "obs").leaves
    return [leaf for leaf in leaves if not (leaf.path and leaf.path[0] in hidden)]


def obstacle(run: Run, group: Group) -> str | None:
    """Why the need for memory cannot be measured in this run, if it cannot."""

    def width(leaf: Leaf) -> float:
        counts = None if isinstance(leaf.space, spaces.MultiBinary) else choice_counts(leaf)
        return (
            math.inf if not isinstance(leaf, Dense) else math.prod(leaf.shape) if counts is None else int(counts.sum())
        )

    if group.multi_agent:
        return "with several agents"
    if run.base_policy is not None:
        return "beside a base policy"
    if getattr(run.algorithm, "her", 0) or (run.network and run.network.encoder is not None):
        return "with an encoder of your own, or with her"
    if not all(
        0 < sum(map(width, leaves)) <= _MOST_NUMBERS for leaves in (leaves_read(run, group), group.action.leaves)
    ):
        return f"for sets, or for more than {_MOST_NUMBERS} numbers or choices"
    return None


def choices(run: Run, group: Group, need: Need | None, is_measured: bool) -> Iterator[tuple[str, Choice]]:
    """Yields `frames`, and `memory` if the policy needs an LSTM."""
    if cause := obstacle(run, group):
        yield "frames", Choice(1, f"the need for memory is not measured {cause}")
    elif not is_measured:
        yield "frames", Choice(1, "the pilot took too few steps to measure the need for memory")
    elif need is None:
        yield "frames", Choice(1, "the past predicts little that the present does not")
    else:
        gain = f"{need.gain:.0%} more of {need.target} than the present does, so pass act its state"
        if need.frames is None:
            yield "memory", Choice(_MEMORY, f"the start of an episode predicts {gain}")
            yield "frames", Choice(1, "memory reaches further back")
        else:
            yield "frames", Choice(need.frames, f"the last few observations predict {gain}")


def need_of_past(steps: Steps, obs: Sequence[Leaf], action: Sequence[Leaf]) -> Need | None:
    """From steps of random play. None if the present is enough."""
    now, after, acted, reward, age = _steps(steps, obs, action)
    # A clock that goes up by the same amount in each step differs by its rounding, which the past would predict.
    is_steady = (after - now).std(0) <= _ROUNDING * abs(after).max(0)
    targets = _standardised(np.column_stack([np.where(is_steady, 0.0, after - now), reward]))
    now, acted = _standardised(now), _standardised(acted)
    both = np.column_stack([now, acted])
    rng = np.random.default_rng(0)
    mixed = both @ rng.standard_normal((both.shape[1], _RANDOM_FEATURES)) / np.sqrt(both.shape[1])
    curves = np.cos(mixed + rng.uniform(0, 2 * np.pi, _RANDOM_FEATURES))
    present = np.column_stack([_with_products(now, acted), acted, curves, np.ones(len(now))])

    rows = np.arange(len(now))
    frames = [now[rows - np.minimum(back, age)] for back in range(max(_FRAMES))]
    changes = _standardised(np.column_stack([frames[back] - frames[back + 1] for back in range(len(frames) - 1)]))
    pasts: dict[int | None, Array] = {count: changes[:, : (count - 1) * now.shape[1]] for count in _FRAMES}
    pasts = {count: past for count, past in pasts.items() if past.shape[1] <= _MOST_COLUMNS}
    pasts[None] = now[rows - age]
    with one_blas_thread():
        errors = _held_out_errors(present, targets)
        if errors.mean(0).max() < _LEAST_GAIN:
            return None
        gains = {
            count: _sure_gain(
                errors, _held_out_errors(np.column_stack([present, _with_products(past, acted)]), targets)
            )
            for count, past in pasts.items()
        }
    # What frames can give is looked for first, since they cost far less than an LSTM.
    most = max(gain.max() for gain in gains.values())
    count, gain = next((count, gain) for count, gain in gains.items() if gain.max() >= 0.75 * most)
    target = "the reward" if gain.argmax() == len(gain) - 1 else "the next observation"
    return Need(count, min(float(gain.max()), 1.0), target) if most else None


def _steps(steps: Steps, obs: Sequence[Leaf], action: Sequence[Leaf]) -> list[Array]:
    """Each step's observation, next observation, action, reward and place in its episode."""
    table, rows = _as_numbers(obs, steps.inputs), np.arange(len(steps.is_last))
    age = rows - np.maximum.accumulate(np.where(np.roll(steps.is_last, 1), rows, 0))
    columns = table[rows], table[steps.next], _as_numbers(action, steps.outputs), steps.outputs[REWARD], age
    return [column[:_MOST_ROWS] for column in columns]


def _as_numbers(leaves: Sequence[Leaf], fields: Mapping[str, Any]) -> Array:
    parts = []
    for leaf in leaves:
        values = fields[leaf.name].reshape(len(fields[leaf.name]), -1)
        if isinstance(leaf.space, spaces.MultiBinary) or (counts := choice_counts(leaf)) is None:
            parts.append(values)
        else:
            choices = values - np.ravel(leaf.space.start)
            parts += [choices[:, at, None] == np.arange(count) for at, count in enumerate(counts)]
    return np.concatenate(parts, 1, dtype=np.float64)


def _standardised(x: Array) -> Array:
    """A column that never varies becomes 0."""
    centred = x - x[0]
    centred -= centred.mean(0)
    deviation = centred.std(0)
    return centred / np.where(deviation > 0, deviation, np.inf)  # type: ignore[no-any-return]


def _with_products(x: Array, acted: Array) -> Array:
    """A reward for the action that matches some cue is a product of the two."""
    if x.shape[1] * acted.shape[1] > _MOST_COLUMNS:
        return x
    return np.column_stack([x, (x[:, :, None] * acted[:, None]).reshape(len(x), -1)])


def _held_out_errors(x: Array, targets: Array) -> Array:
    """Squared. Steps are held out in stretches, since neighbours are alike."""
    fold, errors = np.arange(len(x)) // _STRETCH % _FOLDS, np.empty(targets.shape)
    held_out = [(fold == number).nonzero()[0] for number in range(_FOLDS)]
    products = [x[rows].T @ np.column_stack([x[rows], targets[rows]]) for rows in held_out]
    for rows, own in zip(held_out, products, strict=True):
        gram, moments = np.split(sum(products) - own, [x.shape[1]], 1)
        weights = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), moments)
        errors[rows] = (x[rows] @ weights - targets[rows]) ** 2
    return errors


def _sure_gain(before: Array, after: Array) -> Array:
    """For each target, how far the error falls, from no more than its variance. 0 unless the gain is plain.

    Any regression misses some of the present, for which the past can stand in. That leaves much of the error.
    """
    fall, unexplained = before - after, np.minimum(before.mean(0), 1)
    gain, is_sure = unexplained - after.mean(0), fall.mean(0) > _LEAST_ERRORS * fall.std(0) / np.sqrt(len(fall))
    return np.where(is_sure & (gain >= np.maximum(_LEAST_GAIN, _LEAST_CUT * unexplained)), gain, 0.0)
