"""A model with its parameters: what acts."""

import copy
import operator
import os
from pathlib import Path
from types import EllipsisType, FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from canter.data.group import MASK, MASK_KEY, MEMORY, Group, flat_mask, mask_size
from canter.data.layout import Dense, Space
from canter.data.outcomes import Outcome, unmet
from canter.data.ragged import Array, Field, Ragged, Tree, arrays_of
from canter.envs.base_action import asked, is_nested, with_base
from canter.envs.copier import Copier
from canter.envs.rules import ActionCheck, Rule, for_new_episode
from canter.errors import ContractError, UsageError, import_extra, warn
from canter.files import replacing
from canter.nets.model import Forward, Model
from canter.nets.network import Network
from canter.nets.ops import NUMPY

State = Array | None | EllipsisType
"""A policy's memory and stacked frames. None starts an episode, and `...` means that the caller gave none."""

_PASS_STATE = (
    "Pass state=None at the start of an episode, and after that the state that the last call returned: "
    "action, state = policy.act(obs, state)."
)
_WRONG_STATE = "state must be what the last call of act returned, or None to begin an episode."


class _RuleState(NamedTuple):
    """The state of a policy that corrects a rule: this episode's copy of the rule, and the network's memory."""

    rule: Rule
    check: ActionCheck
    memory: State


class _Bound:
    """Keeps a model's forward function from call to call, for as long as the parameters are the same arrays.

    Only a flat model's is kept. It holds the arrays themselves, so it sees any change that is made in place.
    """

    _kept: tuple[Model, list[Array], Forward] | None = None

    def forward(self, model: Model, params: dict[str, Array]) -> Forward:
        if (kept := self._kept) and kept[0] is model and all(map(operator.is_, kept[1], params.values())):
            return kept[2]
        if not model.features.is_flat:
            return model.bind(NUMPY, params)
        # Vectors are viewed as rows, since NumPy is slower over one row if it has to broadcast.
        forward = model.bind(NUMPY, {name: np.atleast_2d(array) for name, array in params.items()})
        self._kept = model, list(params.values()), forward
        return forward

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, ()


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
        base_policy: The rule that it corrects, if it was trained on one. It refuses to act without that.
    """

    def __init__(
        self, observation_space: Space, action_space: Space, *, network: Network | None = None, seed: int = 0
    ) -> None:
        self.model = Model(observation_space, action_space, network or Network())
        self._rng, self.needs_mask = np.random.default_rng(seed), self.model.mask_in_obs
        self.params: dict[str, Array] = self.model.init(self._rng)
        self.deterministic = True
        self.constraints: dict[str, Outcome] = {}
        self.base_policy: Any = None
        self._bound = _Bound()

    @classmethod
    def of(cls, model: Model, params: dict[str, Array], masked: bool = False, **options: Any) -> Self:
        """A policy with those weights. The `options` are those of `with_options`."""
        policy = cls.__new__(cls)
        vars(policy).update(model=model, params=params, needs_mask=masked, deterministic=True, constraints={})
        vars(policy).update(base_policy=None, _bound=_Bound())
        return policy.with_options(rng=options.pop("rng", None) or np.random.default_rng(), **options)

    def with_options(
        self,
        *,
        deterministic: bool | None = None,
        constraints: dict[str, Outcome] | None = None,
        rng: np.random.Generator | None = None,
        base_policy: Any = None,
    ) -> Self:
        """A policy that shares these weights, with other attributes or another generator to sample from."""
        changes = {"deterministic": deterministic, "constraints": constraints, "_rng": rng, "base_policy": base_policy}
        vars(other := copy.copy(self)).update({name: value for name, value in changes.items() if value is not None})
        return other

    def act(
        self, obs: Tree, state: State = ..., deterministic: bool | None = None, mask: Any = None
    ) -> tuple[Tree, Any]:
        """Chooses an action for one observation.

        Args:
            obs: As the env gave it.
            state: What the last call returned, or None at the start of an episode. A policy with memory or stacked
                frames refuses a call without it, and so does one whose base policy could keep state.
            deterministic: Take the likeliest action, and do not sample. By default as the attribute says.
            mask: The legal actions. One under the observation's `action_mask` key is found by itself.

        Returns:
            The action, and the memory to pass back with the next observation.
        """
        if not self.model.correction:
            return self._act(obs, state, deterministic, mask)
        rule, check, memory = self._rule_state(state)
        mask = obs.get(MASK_KEY) if mask is None and self.model.mask_in_obs else mask
        legal = None if mask is None else self._checked(flat_mask(mask, self.model.action.space)[None])[0]
        base = asked(rule, check, obs, legal)
        action, memory = self._act(self._extended(obs, base), memory, deterministic, mask)
        return action, _RuleState(rule, check, memory)

    def _rule_state(self, state: Any) -> _RuleState:
        if (rule := self.base_policy) is None:
            raise UsageError(
                "This policy corrects a base policy, which is code and is not stored. "
                "Pass that rule again, as in load_policy(path, base_policy=rule)."
            )
        if isinstance(state, _RuleState):
            return state
        if state is ... and not (isinstance(rule, FunctionType) and rule.__closure__ is None):
            raise UsageError(f"This policy's base policy may keep state, so the policy needs its state. {_PASS_STATE}")
        if not (state is None or state is ...):
            raise UsageError(_WRONG_STATE)
        own = for_new_episode(Copier(rule, [int(self._rng.integers(1 << 32))]))
        return _RuleState(own, ActionCheck(self.model.action, "base_policy"), state)

    def _extended(self, obs: Tree, base: Any) -> Tree:
        return with_base(obs, base, is_nested(self.model.observation_space))

    def _act(self, obs: Tree, state: State, deterministic: bool | None, mask: Any) -> tuple[Tree, Array | None]:
        model, inputs, state = self.model, {}, self._given(state)
        for leaf in model.obs.leaves:
            try:
                inputs[leaf.name] = leaf.as_row(leaf.pick(obs) if leaf.path else obs)
            except ContractError as error:
                raise ContractError(f"{error}. act takes one observation, as in obs, info = env.reset().") from None
        if mask is None and model.mask_in_obs:
            mask = obs.get(MASK_KEY)
        masks = None if mask is None else flat_mask(mask, model.action.space)[None]
        actions, memory = self.act_on_fields(
            inputs, None if state is None else np.asarray(state)[None], deterministic, masks
        )
        for name, rows in actions.items():
            actions[name] = rows[0]
        return model.action.join(actions), None if memory is None else memory[0]

    def act_batch(
        self,
        obs: Tree,
        state: State = ...,
        deterministic: bool | None = None,
        mask: Any = None,
        base_action: Any = None,
    ) -> tuple[Tree, Array | None]:
        """Chooses actions for B observations at once.

        Args:
            obs: Nested as the space is, with a first axis of B, as a vector env gives them. A `Sequence` field is a
                `Ragged` or a list of B values, and a `Graph` field a list.
            state: `[B, size]`, what the last call returned, with zeros in the rows whose episodes start. None starts
                all of them. A policy with memory or stacked frames refuses a call without it.
            deterministic: Take the likeliest actions, and do not sample. By default as the attribute says.
            mask: `[B, choices]`, the legal actions. One under the `action_mask` key is found by itself.
            base_action: `[B, ...]`, the base policy's action for each observation, if the policy corrects one.

        Returns:
            The actions, nested as their space is, and the memory to pass back.
        """
        model, inputs, state = self.model, dict[str, Field](), self._given(state)
        if bool(model.correction) != (base_action is not None):
            raise UsageError("act_batch takes base_action, the rule's actions, just if the policy corrects a rule.")
        obs = self._extended(obs, base_action) if model.correction else obs
        for leaf in model.obs.leaves:
            try:
                values = leaf.pick(obs)
                if isinstance(leaf, Dense):
                    inputs[leaf.name] = leaf.convert(values, (len(values),))
                else:
                    inputs[leaf.name] = values if isinstance(values, Ragged) else leaf.as_rows(values)
            except (ContractError, TypeError) as error:
                raise ContractError(f"{error}. act_batch takes observations with a first axis for the rows.") from None
        if mask is None and model.mask_in_obs:
            mask = obs.get(MASK_KEY)
        masks = None if mask is None else np.asarray(mask).reshape(len(mask), -1) != 0
        actions, memory = self.act_on_fields(inputs, None if state is None else np.asarray(state), deterministic, masks)
        return model.action.join(actions), memory

    def _given(self, state: State) -> Array | None:
        if state is not ...:
            return state
        if self.model.memory_size:
            raise UsageError(f"This policy has memory or stacked frames, so it needs its state. {_PASS_STATE}")
        return None

    def act_on_fields(
        self, inputs: dict[str, Field], state: Array | None, deterministic: bool | None, mask: Array | None
    ) -> tuple[dict[str, Array], Array | None]:
        """As `act_batch`, for observations and actions in canter's own form: an array for each leaf, by its name."""
        model, head = self.model, self.model.head
        for name, field in inputs.items():
            if _has_nan(field) if type(field) is np.ndarray else any(map(_has_nan, arrays_of(field))):
                raise ContractError(f"{name} holds NaN, so no action can be chosen for it.")
        if mask is not None:
            inputs[MASK] = self._checked(mask)
        elif self.needs_mask:
            raise UsageError(
                "This policy was trained with an action mask, and would choose illegal actions without one. "
                'Pass it as mask=, from info["action_mask"] or env.action_masks(). All ones allow every action.'
            )
        if len(lengths := set(map(len, inputs.values()))) > 1:
            raise ContractError(
                f"The fields differ in their rows: { {name: len(field) for name, field in inputs.items()} }."
            )
        rows = lengths.pop()
        if model.memory_size:
            if state is not None and state.shape != (rows, model.memory_size):
                raise UsageError(_WRONG_STATE)
            inputs[MEMORY] = np.zeros((rows, model.memory_size), np.float32) if state is None else state
        out, memory = self._bound.forward(model, self.params)(inputs)
        if _has_nan(out):
            raise ContractError("The network gives NaN for this observation, which is too large or infinite.")
        deterministic = self.deterministic if deterministic is None else deterministic
        if deterministic and head.is_argmax and not model.correction:
            return {model.action.name: out.argmax(-1)}, memory
        noise = np.zeros((rows, head.noises), np.float32) if deterministic else head.noise(self._rng, (rows,))
        return model.chooser(inputs)(out, head.constant(np, self.params), noise), memory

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

        Its inputs are `obs`, or one for each field, then `base_action`, `mask` and `state` if it has them. Its
        outputs are `action` and `next_state`.
        It warns if the policy has not been shown to keep a constraint of its run.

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


class PolicyRule:
    """A policy in the form of a rule. It holds the state of one episode."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._state = policy, None

    def __call__(self, obs: Tree, mask: Array | None) -> Tree:
        action, self._state = self._policy.act(obs, self._state, mask=mask)
        return action


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.count_nonzero(np.isnan(array)))
