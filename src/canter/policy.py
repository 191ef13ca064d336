"""A model with its parameters: what acts."""

import copy
import os
from pathlib import Path
from types import EllipsisType
from typing import Any, Self

import numpy as np

from canter.data.group import MASK, MASK_KEY, MEMORY, Group, flat_mask, mask_size
from canter.data.layout import Dense, Leaf, Space
from canter.data.outcomes import Outcome, unmet
from canter.data.ragged import Array, Field, Ragged, Tree, arrays_of
from canter.errors import ContractError, UsageError, import_extra, warn
from canter.files import replacing
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import NUMPY

State = Array | None | EllipsisType
"""A policy's memory and stacked frames. None starts an episode, and `...` means that the caller gave none."""


class Policy:
    """A network that chooses actions, in NumPy alone. Constructing one gives an untrained PPO policy.

    Args:
        observation_space: Of one env.
        action_space: Of one env.
        network: By default `Network()`.
        seed: For its weights, and for the actions that it samples.

    Attributes:
        params: A flat dict of arrays, the statistics that normalise observations among them.
        needs_mask: Whether it was trained with an action mask. It then refuses to act without one.
        deterministic: Whether it takes its likeliest action unless told otherwise. It is False if its run found that
            sampling scores better, as when the likeliest actions go round in a loop.
        constraints: The `Outcome` of each of its run's constraints, as the run has measured it for these weights.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, *, network: Network | None = None, seed: int = 0
    ) -> None:
        self.model = Model(observation_space, action_space, network or Network())
        self._rng, self.needs_mask = np.random.default_rng(seed), self.model.mask_in_obs
        self.params: dict[str, Array] = self.model.init(self._rng)
        self.deterministic = True
        self.constraints: dict[str, Outcome] = {}

    @classmethod
    def of(cls, model: Model, params: dict[str, Array], masked: bool = False, **options: Any) -> Self:
        """A policy with those weights. The `options` are those of `with_options`."""
        policy = cls.__new__(cls)
        vars(policy).update(model=model, params=params, needs_mask=masked, deterministic=True, constraints={})
        return policy.with_options(rng=options.pop("rng", None) or np.random.default_rng(), **options)

    def with_options(
        self,
        *,
        deterministic: bool | None = None,
        constraints: dict[str, Outcome] | None = None,
        rng: np.random.Generator | None = None,
    ) -> Self:
        """A policy that shares these weights, with other attributes or another generator to sample from."""
        changes = {"deterministic": deterministic, "constraints": constraints, "_rng": rng}
        vars(other := copy.copy(self)).update({name: value for name, value in changes.items() if value is not None})
        return other

    def act(
        self, obs: Tree, state: State = ..., deterministic: bool | None = None, mask: Any = None
    ) -> tuple[Tree, Array | None]:
        """Chooses an action for one observation.

        Args:
            obs: As the env gave it.
            state: What the last call returned, or None at the start of an episode. A policy with memory or stacked
                frames refuses a call without it.
            deterministic: Take the likeliest action, and do not sample. By default as the attribute says.
            mask: The legal actions. One under the observation's `action_mask` key is found by itself.

        Returns:
            The action, and the memory to pass back with the next observation.
        """
        model, inputs, state = self.model, {}, self._given(state)
        for leaf in model.obs.leaves:
            try:
                inputs[leaf.name] = _packed(leaf, [leaf.pick(obs)])
            except ContractError as error:
                raise ContractError(f"{error}. act takes one observation, as in obs, info = env.reset().") from None
        if mask is None and model.mask_in_obs:
            mask = obs.get(MASK_KEY)
        masks = None if mask is None else flat_mask(mask, model.action.space)[None]
        actions, memory = self.act_on_fields(
            inputs, None if state is None else np.asarray(state)[None], deterministic, masks
        )
        return next(model.action.rows(actions)), None if memory is None else memory[0]

    def act_batch(
        self, obs: Tree, state: State = ..., deterministic: bool | None = None, mask: Any = None
    ) -> tuple[Tree, Array | None]:
        """Chooses actions for B observations at once.

        Args:
            obs: Nested as the space is, with a first axis of B, as a vector env gives them. A `Sequence` field is a
                `Ragged` or a list of B values, and a `Graph` field a list.
            state: `[B, size]`, what the last call returned, with zeros in the rows whose episodes start. None starts
                all of them. A policy with memory or stacked frames refuses a call without it.
            deterministic: Take the likeliest actions, and do not sample. By default as the attribute says.
            mask: `[B, choices]`, the legal actions. One under the `action_mask` key is found by itself.

        Returns:
            The actions, nested as their space is, and the memory to pass back.
        """
        model, inputs, state = self.model, dict[str, Field](), self._given(state)
        for leaf in model.obs.leaves:
            try:
                values = leaf.pick(obs)
                if isinstance(leaf, Dense):
                    inputs[leaf.name] = leaf.convert(values, (len(values),))
                else:
                    inputs[leaf.name] = values if isinstance(values, Ragged) else _packed(leaf, values)
            except (ContractError, TypeError) as error:
                raise ContractError(f"{error}. act_batch takes observations with a first axis for the rows.") from None
        if mask is None and model.mask_in_obs:
            mask = obs.get(MASK_KEY)
        masks = None if mask is None else np.asarray(mask).reshape(len(mask), -1) != 0
        actions, memory = self.act_on_fields(inputs, None if state is None else np.asarray(state), deterministic, masks)
        return model.action.join(actions), memory

    def _given(self, state: State) -> Array | None:
        if not isinstance(state, EllipsisType):
            return state
        if self.model.memory_size:
            raise UsageError(
                "This policy has memory or stacked frames, so it needs its state. Pass state=None at the start of an "
                "episode, and after that the state that the last call returned: action, state = policy.act(obs, state)."
            )
        return None

    def act_on_fields(
        self, inputs: dict[str, Field], state: Array | None, deterministic: bool | None, mask: Array | None
    ) -> tuple[dict[str, Array], Array | None]:
        """As `act_batch`, for observations and actions in canter's own form: an array for each leaf, by its name."""
        model, head = self.model, self.model.head
        for name, field in inputs.items():
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays_of(field)):
                raise ContractError(f"{name} holds NaN, so no action can be chosen for it.")
        if mask is not None:
            inputs[MASK] = self._checked(mask)
        elif self.needs_mask:
            raise UsageError(
                "This policy was trained with an action mask, and would choose illegal actions without one. "
                'Pass it as mask=, from info["action_mask"] or env.action_masks(). All ones allow every action.'
            )
        rows, *others = {len(field) for field in inputs.values()}
        if others:
            raise ContractError(
                f"The fields differ in their rows: { {name: len(field) for name, field in inputs.items()} }."
            )
        if model.memory_size:
            if state is not None and state.shape != (rows, model.memory_size):
                raise UsageError("state must be what the last call of act returned, or None to begin an episode.")
            inputs[MEMORY] = np.zeros((rows, model.memory_size), np.float32) if state is None else state
        out, memory = model.bind(NUMPY, self.params)(inputs)
        if np.isnan(out).any():
            raise ContractError("The network gives NaN for this observation, which is too large or infinite.")
        deterministic = self.deterministic if deterministic is None else deterministic
        noise = np.zeros((rows, head.noises), np.float32) if deterministic else head.noise(self._rng, (rows,))
        return head.chooser()(out, head.constant(np, self.params), noise), memory

    def require_fit(self, group: Group, who: str = "The policy", env: str = "the env") -> None:
        """Raises unless it can play for these agents."""
        self.model.for_actions(group.action.space).require_fit(group, who, env)
        if self.needs_mask and group.mask_source is None:
            raise UsageError(f"{who} was trained with an action mask, but {env} gives none, or masks is off.")

    def _checked(self, mask: Array) -> Array:
        self._require_maskable()
        if mask.shape[1] != self.model.head.choices:
            raise UsageError(f"mask must have {self.model.head.choices} entries, one per choice, not {mask.shape[1]}.")
        if not self.model.head.has_legal(mask).all():
            raise ContractError("The mask allows no action.")
        return mask

    def _require_maskable(self) -> None:
        if mask_size(self.model.action) is None:
            raise UsageError(f"A mask needs actions that are all discrete, and these are {self.model.action.space}.")

    def to_onnx(self, path: str | os.PathLike[str], *, mask: bool | None = None) -> Path:
        """Writes the policy as one ONNX file, which acts as `act_batch` does on any number of raw observations.

        Its inputs are `obs`, or one for each field, then `mask` and `state` if it has them. Its outputs are `action`
        and `next_state`. It warns if the policy has not been shown to keep a constraint of its run.

        Args:
            path: The file. It is replaced if it exists.
            mask: Whether it takes an action mask. By default it does if it was trained with one.

        Returns:
            The file's path.

        Raises:
            UsageError: If it has an encoder of your own that cannot be exported.
        """
        import_extra("onnx", "Export to ONNX")
        from canter.convert.onnx.export import to_onnx

        if mask:
            self._require_maskable()
        exported = to_onnx(self.model, self.params, self.needs_mask if mask is None else mask, self.deterministic)
        file = Path(path).expanduser()
        with replacing(file) as partial:
            partial.write_bytes(exported.SerializeToString())
        if problem := unmet(self.constraints):
            warn(f"This policy has not been shown to keep its constraints. {problem}")
        return file

    def __repr__(self) -> str:
        return f"Policy({sum(array.size for array in self.params.values()):,} parameters, {self.model.network})"


def _packed(leaf: Leaf, values: Any) -> Field:
    cells = np.empty((len(values), *leaf.shape), leaf.dtype)
    for row, value in enumerate(values):
        cells[row] = leaf.convert(value)
    return leaf.pack(cells)
