"""A model with its parameters: what acts."""

from typing import Any, Self

import numpy as np

from canter.data.group import MASK, MASK_KEY, MEMORY, flat_mask
from canter.data.layout import Space
from canter.data.ragged import Array, Tree, arrays_of
from canter.errors import ContractError, UsageError
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import NUMPY


class Policy:
    """A network that chooses actions, in NumPy alone. Constructing one gives an untrained PPO policy.

    Attributes:
        params: A flat dict of arrays, the statistics that normalise observations among them.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, *, network: Network | None = None, seed: int = 0
    ) -> None:
        self.model = Model(observation_space, action_space, network or Network())
        self._rng = np.random.default_rng(seed)
        self.params: dict[str, Array] = self.model.init(self._rng)

    @classmethod
    def of(cls, model: Model, params: dict[str, Array]) -> Self:
        policy = cls.__new__(cls)
        policy.model, policy.params, policy._rng = model, params, np.random.default_rng()
        return policy

    def act(
        self, obs: Tree, state: Array | None = None, deterministic: bool = True, mask: Any = None
    ) -> tuple[Tree, Array | None]:
        """An action for one observation, as the env gave it, and the memory to pass back with the next.

        Args:
            state: None at the start of an episode, and always for a network without memory.
            mask: The legal actions. One under the observation's `action_mask` key is found by itself.
        """
        model, head = self.model, self.model.head
        inputs: dict[str, Any] = {}
        for leaf in model.obs.leaves:
            cells = np.empty((1, *leaf.shape), leaf.dtype)
            try:
                cells[0] = leaf.convert(leaf.pick(obs))
            except ContractError as error:
                raise ContractError(f"{error}. act takes one observation, as in obs, info = env.reset().") from None
            inputs[leaf.name] = leaf.pack(cells)
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays_of(inputs[leaf.name])):
                raise ContractError(f"{leaf.name} holds NaN, so no action can be chosen for it.")
        if mask is None and model.mask_in_obs:
            mask = obs.get(MASK_KEY)
        if mask is not None:
            inputs[MASK] = self._checked(flat_mask(mask, model.action.space))[None]
        if model.memory_size:
            if state is not None and np.shape(state) != (model.memory_size,):
                raise UsageError("state must be what the last call of act returned, or None to begin an episode.")
            inputs[MEMORY] = np.zeros((1, model.memory_size), np.float32) if state is None else np.asarray(state)[None]
        out, memory = model.bind(NUMPY, self.params)(inputs)
        if np.isnan(out).any():
            raise ContractError("The network gives NaN for this observation, which is too large or infinite.")
        noise = np.zeros((1, head.noises), np.float32) if deterministic else head.noise(self._rng, (1,))
        actions = head.chooser()(out, head.constant(np, self.params), noise)
        return next(model.action.rows(actions)), None if memory is None else memory[0]

    def _checked(self, mask: Array) -> Array:
        if len(mask) != self.model.head.choices:
            raise UsageError(f"mask must have {self.model.head.choices} entries, one per choice, not {len(mask)}.")
        if not self.model.head.has_legal(mask):
            raise ContractError("The mask allows no action.")
        return mask

    def __repr__(self) -> str:
        return f"Policy({sum(array.size for array in self.params.values()):,} parameters, {self.model.network})"
