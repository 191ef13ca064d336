"""The interface of an algorithm that learns from each rollout once, and the data that it is shown."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self

import numpy as np

from canter.data.choice import Choice
from canter.data.group import LOG_PROB, PAIR, REWARD, SAMPLE, SIGN, TERMINATED
from canter.data.ragged import Field
from canter.errors import UsageError, require_choice, require_counts, require_positive
from canter.learn.backend.deferred import jax, jnp
from canter.learn.interface.algorithm import Algorithm
from canter.learn.interface.batches import Rows, Windows
from canter.learn.interface.facts import Facts
from canter.learn.interface.trainable import Loss, Trainable
from canter.nets.actions.head import Kind
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor

_SHORTEST_ROLLOUT, _LONGEST_ROLLOUT, _MOST_IN_ROUND = 32, 128, 8192


@dataclass(frozen=True, kw_only=True)
class _PaddedRows(Rows):
    _weight: Tensor  # [rows]: adds up to 1, and is 0 on the rows that only fill the arrays out to a compiled size.

    def mean(self, x: Tensor) -> Tensor:
        """The mean of `[rows]`. Unlike `x.mean()`, it leaves out any rows that canter has added as padding."""
        return x @ self._weight

    def evenly_weighted(self) -> Self:
        """The same rows, with any padding counted as real."""
        return dataclasses.replace(self, _weight=jnp.full_like(self._weight, 1 / len(self._weight)))

    def variance(self, x: Tensor) -> Tensor:
        return self.mean((x - self.mean(x)) ** 2)

    def standardize(self, x: Tensor, min_std: float = 0.0) -> Tensor:
        """Zero mean and unit variance, or less if its deviation is below `min_std`. A single row is left as it is."""
        std = jnp.maximum(jnp.sqrt(self.variance(x)), min_std)
        return jnp.where(self._weight < 1, (x - self.mean(x)) / (std + 1e-8), x)


@dataclass(frozen=True, kw_only=True)
class Rollout(_PaddedRows):
    """One policy's transitions of a round, each agent's in the order in which they happened. Arrays are `[R]`."""

    reward: Tensor
    terminated: Tensor
    linked: Tensor
    """Whether the next row is the next step of the same episode."""
    value: Tensor
    next_value: Tensor
    """Of the true next observation, also at the end of an episode."""
    old_log_prob: Tensor
    """Of the action, under the policy that took it."""
    _sign: Tensor = 1  # -1 where the next row is the other player's, whose value is this one's loss.
    _pair: Tensor = None  # The column `PAIR`, if episodes are paired. It is 0 on padding.
    _sweep: Callable[[Callable[[Any, Tensor], Tensor]], tuple[Tensor, Tensor]]
    # Runs the networks on every observation. Gives a measure of their outputs and the action, there and at the next.

    @cached_property
    def log_prob(self) -> Tensor:
        """Of the action, as the update begins. With `overlap`, the policy has learnt since it acted."""
        return self._sweep(lambda outputs, sample: outputs.distribution.log_prob(sample))[0]

    @cached_property
    def features(self) -> tuple[Tensor, Tensor]:
        """What the encoder makes `[R, features]` of each observation, and of the true next one."""
        return self._sweep(lambda outputs, sample: outputs.features)

    def discounted_sum(self, x: Tensor, discount: Tensor) -> Tensor:
        """`y[t] = x[t] + discount[t] * y[t + 1]`, stopping where an episode or the rollout ends."""
        places = jnp.arange(len(x))

        def double(power: Tensor, sums: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            """From each row's sum over its next `2 ** power` rows, and their discount, to those over twice as many."""
            (total, kept), ahead = sums, places + (1 << power)
            return total + kept * total.take(ahead, mode="clip"), kept * kept.take(ahead, mode="clip")

        first = x, (discount * (self.linked & (places < len(x) - 1))).astype(x.dtype)
        return jax.lax.fori_loop(0, (len(x) - 1).bit_length(), double, first)[0]

    def advantages(self, gamma: float, gae_lambda: float) -> Tensor:
        """Generalized advantage estimation (Schulman et al., 2016). A time limit bootstraps; termination does not."""
        discount = gamma * self._sign
        error = self.reward + discount * jnp.where(self.terminated, 0.0, self.next_value) - self.value
        return self.discounted_sum(error, discount * gae_lambda)

    def without_luck(self, advantage: Tensor) -> Tensor:
        """Subtracts what other envs' advantages at the same step of the same episode predict. See `pair_episodes`.

        Those do not depend on this row's action, so they are a baseline (Mao et al., 2019). Their weight is fitted over
        the rollout, and falls to 0 where they predict nothing. Without paired episodes, nothing changes.
        """
        if self._pair is None:
            return advantage
        is_real = self._weight > 0
        own = jnp.where(is_real, advantage - self.mean(advantage), 0.0)
        total, count = (jax.ops.segment_sum(x, self._pair, len(own) + 1)[self._pair] for x in (own, 1.0 * is_real))
        others = (total - own) / jnp.maximum(count - 1, 1)
        return advantage - jnp.clip(self.mean(own * others) / (self.mean(others**2) + 1e-12), 0, 1) * others


@dataclass(frozen=True, kw_only=True)
class Minibatch(_PaddedRows):
    """B transitions and, in `loss`, what the actor-critic now makes of them. Arrays are `[B]`."""

    old_log_prob: Tensor
    """Under the policy that acted."""
    targets: dict[str, Tensor]
    """These rows of what `targets` returned."""
    obs: dict[str, Field] = field(default_factory=dict)
    """In the form that networks take."""
    action: Tensor = None
    """`[B]`, the index of a discrete action; or `[B, width]`, in units where any bounds are -1 and 1."""
    log_prob: Tensor = None
    entropy: Tensor = None
    overshoot: Tensor = None
    """The squared distance by which the mean of a continuous action is more than halfway to a bound."""
    value: Tensor = None
    heads: dict[str, Callable[..., Any]] = field(default_factory=dict)
    """Each of the actor-critic's `heads`, as a function of any further arguments that its `apply` takes."""
    params: Params = field(default_factory=dict)
    """The weights of actor and critic by name, for a penalty on them."""
    memory_starts: Tensor = None  # [L, S]: where memory takes the state that acting recorded.


@dataclass(frozen=True, kw_only=True)
class OnPolicyAlgorithm(Algorithm):
    """Trains a stochastic actor and a value critic on each round's rollout. A subclass writes `targets` and `loss`.

    Both are traced by JAX, into one compiled update.
    """

    epochs: int = 1
    """Passes over each round's transitions."""
    max_grad_norm: float = 0.5
    """Longer gradients are scaled down to this."""
    sequence_length: int | None = None
    """With memory, the steps that a gradient reaches back over. Fewer are quicker. By default as many as fit."""
    central_critic: bool = False
    """Have the critic also read the PettingZoo env's state(), or else all agents' observations. PPO is then MAPPO."""

    policy_kind: ClassVar[Kind] = "stochastic"
    default_network: ClassVar[Network] = Network()
    default_num_envs: ClassVar[int] = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, *self._given("epochs"))
        require_choice("central_critic", self.central_critic, (False, True))
        require_counts(self, "sequence_length", optional=True)
        require_positive("max_grad_norm", self.max_grad_norm)

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        steps = max(min(_LONGEST_ROLLOUT, _MOST_IN_ROUND // facts.num_envs), _SHORTEST_ROLLOUT)
        return super().defaults(facts) | {
            "rollout_steps": Choice(steps, f"a round then has {steps * facts.num_envs:,} steps"),
            "gamma": facts.gamma(longest_horizon=1000),
        }

    def targets(self, rollout: Rollout) -> dict[str, Tensor]:
        """Arrays `[R, ...]` for the loss to use, worked out before the first gradient step. Scalars are logged."""
        return {}

    def loss(self, batch: Minibatch) -> Loss:
        """What each gradient step lowers."""
        raise UsageError(f"{type(self).__name__} must define loss(self, batch), which returns a scalar.")

    def networks(self) -> dict[str, Trainable]:
        """The actor and the critic learn as one, from `loss`. Change that entry to add heads or set an optimiser."""
        return {"policy": Trainable("actor_critic", self._actor_critic_loss, max_grad_norm=self.max_grad_norm)}

    def _actor_critic_loss(self, nets: Any, batch: Minibatch) -> Loss:
        outputs = nets.policy(batch.obs, batch.memory_starts)
        log_prob, entropy = outputs.distribution.log_prob(batch.action), outputs.distribution.entropy()
        found = {"value": outputs.value, "heads": outputs.heads, "params": outputs.params}
        found["overshoot"] = outputs.distribution.overshoot()
        return self.loss(dataclasses.replace(batch, log_prob=log_prob, entropy=entropy, **found))

    def read_minibatches(
        self, nets: Any, windows: Windows, shared: Rows
    ) -> tuple[Callable[[Tensor], Rows], dict[str, Tensor]]:
        columns, lines = windows.columns, windows.lines["minibatches"]
        targets, summary = self._checked_targets(_rollout(nets, windows, shared))
        starts = jnp.concatenate([jnp.ones(1), ~columns["linked"][:-1]])
        # One table, so that a minibatch takes one gather.
        parts = [starts, columns[LOG_PROB], columns[SAMPLE], *targets.values()]
        table = jnp.column_stack([part.reshape(len(part), -1) for part in parts])
        edges = np.cumsum([math.prod(part.shape[1:]) for part in parts[:-1]])

        def minibatch(number: Tensor) -> Minibatch:
            is_real, pieces = lines.places[number] >= 0, jnp.split(table[lines.rows(number)], edges, 1)
            start, old_log_prob, action, *rest = (
                piece.reshape(-1, *part.shape[1:]).astype(part.dtype) for piece, part in zip(pieces, parts, strict=True)
            )
            return Minibatch(
                obs=windows.observations("minibatches", number),
                action=action,
                old_log_prob=old_log_prob,
                targets=dict(zip(targets, rest, strict=True)),
                normalized=shared.normalized,
                memory_starts=(start.reshape(is_real.shape) > 0) | ~is_real,
                _weight=is_real.ravel() / is_real.sum(),
            )

        return minibatch, summary

    def _checked_targets(self, rollout: Rollout) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """What `targets` returns: the arrays, and the scalars."""
        targets, who = self.targets(rollout), f"{type(self).__name__}.targets"
        if not isinstance(targets, Mapping):
            raise UsageError(f"{who} must return a dict of arrays, not a {type(targets).__name__}.")
        for name, target in targets.items():
            if jnp.shape(target)[:1] not in ((), rollout.reward.shape):
                raise UsageError(
                    f"{who} must give {name!r} as one number a row, or an array a row, not {jnp.shape(target)}."
                )
        scalars = {name: jnp.float32(target) for name, target in targets.items() if not jnp.ndim(target)}
        return {name: target for name, target in targets.items() if name not in scalars}, scalars


def _rollout(nets: Any, windows: Windows, shared: Rows) -> Rollout:
    columns, sweep = windows.columns, partial(_sweep, nets, windows)
    value, next_value = sweep(lambda outputs, sample: outputs.value, shape=())
    is_real = columns["next"] > 0
    return Rollout(
        reward=columns[REWARD],
        terminated=columns[TERMINATED],
        linked=columns["linked"],
        value=value,
        next_value=next_value,
        old_log_prob=columns[LOG_PROB],
        normalized=shared.normalized,
        random_keys=shared.random_keys,
        _sign=columns.get(SIGN, 1),
        _pair=columns.get(PAIR),
        _sweep=sweep,
        _weight=is_real / is_real.sum(),
    )


def _sweep(
    nets: Any, windows: Windows, measure: Callable[[Any, Tensor], Tensor], shape: tuple[int, ...] | None = None
) -> tuple[Tensor, Tensor]:
    """Takes the observations a few at a time, so that images need little memory. `shape` is that of one result."""
    lines, columns = windows.lines["sweeps"], windows.columns

    def measured(line: Tensor) -> Tensor:
        outputs = nets.policy(windows.observations("sweeps", line), jnp.ones((1, lines.places.shape[1]), bool))
        return measure(outputs, jnp.take(columns[SAMPLE], lines.rows(line), 0, mode="clip"))

    shape = jax.eval_shape(measured, 0).shape[1:] if shape is None else shape
    empty = jnp.zeros(lines.places.shape + shape)
    results = jax.lax.fori_loop(0, lines.number, lambda line, done: done.at[line].set(measured(line)), empty)
    results = results.reshape(-1, *shape)
    return jnp.take(results, jnp.arange(len(columns["next"])), 0, mode="clip"), results[columns["next"]]
