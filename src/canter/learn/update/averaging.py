"""A running average of the actor's weights, which smooths out the noise of a high learning rate."""

from canter.learn.backend.compiled import State
from canter.learn.backend.deferred import jnp
from canter.nets.ops import Tensor

AVERAGE = "average"
"""In a state, if the algorithm has `average_weights`: the average of the actor's flat parameters."""

_SHARE, _MOST_STEPS = 0.05, 1000  # The average reaches back over this share of the gradient steps so far.


def moved_average(state: State, actor: str, earlier_steps: Tensor, steps: Tensor) -> State:
    """Gives the new average, if the state has one, after the gradient steps between those two counts."""
    if AVERAGE not in state:
        return {}
    weight = jnp.minimum((steps - earlier_steps) / jnp.minimum(_SHARE * steps, _MOST_STEPS), 1)
    return {AVERAGE: (1 - weight) * state[AVERAGE] + weight * state[actor]}
