"""Estimates of return, as pure functions."""

import jax
import jax.numpy as jnp

from canter.nets.ops import Tensor


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    linked: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Generalized advantage estimation (Schulman et al., 2016). All arrays are `[R]`.

        error[t] = reward[t] + gamma * next_value[t] * (1 - terminated[t]) - value[t]
        advantage[t] = error[t] + gamma * gae_lambda * linked[t] * advantage[t + 1]

    `next_value` is that of the true next observation, so a time limit bootstraps and only
    termination does not. `linked` says that row t + 1 is the next step of the same episode.
    """
    error = reward + gamma * jnp.where(terminated, 0.0, next_value) - value

    def back(later: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        advantage = row[0] + row[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros((), error.dtype), (error, gamma * gae_lambda * linked), reverse=True)[1]
