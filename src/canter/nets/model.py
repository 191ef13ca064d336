"""All that a policy computes, apart from its parameters."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.group import BASE_KEY, MASK, MASK_KEY, MEMORY, Group, mask_size
from canter.data.layout import Layout, Space
from canter.data.spaces import first_difference, plain_key, same_form, to_json
from canter.errors import UsageError
from canter.machine import require_memory
from canter.nets.actions.correction import Trim, correction_for
from canter.nets.actions.head import Head, Kind
from canter.nets.frames import Frames
from canter.nets.layers import LSTM, MLP
from canter.nets.network import Network
from canter.nets.ops import Ops, Params, Tensor
from canter.nets.packing import Packing
from canter.nets.readers.entities import QUERY_SIZE, Entities, point
from canter.nets.readers.features import Features, Inputs, select

LAST_LAYER, LAST_BIAS = "actor/out/w", "actor/out/b"

Forward = Callable[[Inputs], tuple[Tensor, Tensor | None]]
"""From inputs to the head's outputs, masked, and the memory after this step."""


class Model:
    """Features, the actor's memory and layers, and a head.

    Its state, the input `MEMORY`, is that of its stacked frames and then those of its LSTMs. An on-policy critic's LSTM
    is stepped here too. The state that acting records is then all that learning needs to take up an episode anywhere.

    Args:
        obs_keys: The fields of a `Dict` observation to read. By default all but its action mask.
        masks: Whether an `action_mask` in the observation is a mask, and not a feature.
        normalize: Whether it learns from scaled rewards, and its critics from standardised inputs.
        standardize: Whether its own observations are standardised.
        on_policy: Whether it is an on-policy algorithm's.
        action_units: For some leaves of the action, by name, the `units` of `Continuous`.
        correction: If it corrects the base action in its observation, the scale of a continuous correction.
        trim: The gains and the offsets of that base action, if it has any.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        network: Network,
        *,
        kind: Kind = "stochastic",
        normalize: bool = False,
        standardize: bool = False,
        obs_keys: Sequence[str] | None = None,
        masks: bool = True,
        on_policy: bool = True,
        action_units: Mapping[str, Any] | None = None,
        correction: Sequence[float] | None = None,
        trim: Sequence[Sequence[float]] = (),
    ) -> None:
        self.observation_space = observation_space
        self.network = network = network.settled()
        self.options: dict[str, Any] = {"kind": kind, "normalize": normalize, "obs_keys": obs_keys, "masks": masks}
        self.options |= {"standardize": standardize, "on_policy": on_policy, "action_units": action_units}
        self.options |= {} if correction is None else {"correction": list(correction)}
        self.options |= {"trim": list(map(list, trim))} if trim else {}
        self.normalize, self._standardize = normalize, standardize
        self.action = Layout(action_space, "action")
        keys = list(observation_space.spaces) if isinstance(observation_space, spaces.Dict) else []
        self.mask_in_obs = masks and MASK_KEY in keys and mask_size(self.action) is not None
        if obs_keys is None and self.mask_in_obs and len(keys) > 1:
            obs_keys = [key for key in keys if key != MASK_KEY]
        self._obs_keys = obs_keys
        self.obs = Layout(select(observation_space, obs_keys), "obs")
        self.frames = Frames(self.obs, network.frames or 1)
        self.features = self.new_features("encoder")
        self.correction = None if correction is None else correction_for(self.action, kind, correction, Trim(*trim))
        self.head = self.correction.head if self.correction else Head(self.action, kind, action_units or {})
        if network.pointer is not None and not isinstance(action_space, spaces.Discrete):
            raise UsageError(f"pointer needs a Discrete action, and this env's are {action_space}.")
        owners = [] if not network.memory else ["actor", "critic"] if on_policy else ["actor"]
        self.lstms = [LSTM(f"{name}/lstm", self.features.size, network) for name in owners]
        self.memory_size = self.frames.size + sum(2 * lstm.units for lstm in self.lstms)
        self.core_size = network.memory or self.features.size
        outputs = self.head.outputs if network.pointer is None else QUERY_SIZE
        weights = sum(net.count_weights(self.features.size, outputs) for net in (network, network.for_critic()))
        # An actor and a critic, each with its gradient, Adam's two averages and the copies that an update makes.
        require_memory(32 * weights, f"A network of {weights:,} weights", "Lower the sizes in hidden, or memory.")
        # A near-uniform first policy explores best (Andrychowicz et al., 2020).
        self.actor = MLP("actor", self.core_size, network, outputs, output_gain=0.0 if self.correction else 0.01)

    def new_features(self, name: str) -> Features:
        return Features(name, self.frames.stacked, self.network, self._standardize)

    def init(self, rng: np.random.Generator) -> Params:
        layers: list[Any] = [self.features, *self.lstms, self.actor]
        return {name: array for layer in layers for name, array in layer.init(rng).items()} | self.head.init()

    @cached_property
    def packing(self) -> Packing:
        return Packing(self.init(np.random.default_rng(0)))

    @property
    def multiplications(self) -> int:
        """Roughly the cost of one action."""
        return self.packing.size + self.features.multiplications

    @property
    def is_plain(self) -> bool:
        """Whether it is just dense layers with tanh or ReLU, over numbers and choices."""
        network = self.network
        return (
            self.features.is_flat and network.activation in ("tanh", "relu") and not (self.lstms or network.layer_norm)
        )

    def bind(self, ops: Ops, params: Params) -> Forward:
        return self.with_frames(ops.xp, self.bind_stacked(ops, params))

    def with_frames(self, xp: Any, forward: Forward) -> Forward:
        """Turns a function of stacked frames, such as `bind_stacked` gives, into one of the env's observations."""
        if not self.frames.size:
            return forward

        def stack_and_forward(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
            inputs, frames = self.frames.stack(xp, inputs, inputs[MEMORY])
            out, memory = forward(inputs)
            return out, frames if memory is None else xp.concatenate([frames, memory], -1)

        return stack_and_forward

    def bind_stacked(self, ops: Ops, params: Params) -> Forward:
        """The network from inputs whose frames have been stacked. The memory that it gives is the LSTMs' alone."""
        features, actor = self.features.bind_with_entities(ops, params), self.bind_actor(ops, params)
        lstms = [lstm.bind(ops, params) for lstm in self.lstms]

        def forward(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
            x, entities = features(inputs)
            if not lstms:
                return actor(x, entities, inputs), None
            before = iter(ops.split(inputs[MEMORY][..., self.frames.size :], 2 * len(lstms)))
            states = [part for project, step in lstms for part in step(project(x), next(before), next(before))]
            return actor(states[0], entities, inputs), ops.xp.concatenate(states, -1)

        return forward

    def bind_actor(self, ops: Ops, params: Params) -> Callable[[Tensor, Entities | None, Inputs], Tensor]:
        """From the features, or the LSTM's output, to the head's outputs, masked."""
        mlp, head = self.actor.bind(ops, params), self.head

        def actor(x: Tensor, entities: Entities | None, inputs: Inputs) -> Tensor:
            out = mlp(x) if entities is None else point(ops, mlp(x), entities, head.outputs)
            return head.mask(ops.xp, out, inputs[MASK]) if MASK in inputs else out

        if not (correction := self.correction):
            return actor
        return lambda x, entities, inputs: correction.of_outputs(ops.xp, actor(x, entities, inputs), inputs[self._base])

    def chooser(self, inputs: Inputs) -> Callable[[Tensor, Tensor, Tensor], dict[str, Tensor]]:
        """As `Head.chooser`, for those inputs. It reads them when it is called."""
        choose, name = self.head.chooser(), self.action.leaves[0].name
        if not (correction := self.correction):
            return choose
        return lambda *args: {name: correction.of_action(choose(*args)[name], inputs[self._base])}

    @cached_property
    def _base(self) -> str:
        """The name of the input that holds the base action."""
        return next(leaf.name for leaf in self.obs.leaves if leaf.path == (BASE_KEY,))

    def for_actions(self, space: Space) -> "Model":
        """A pointer's weights serve any number of entities, so this gives it another `Discrete`. Others stay."""
        if self.network.pointer is None or not isinstance(space, spaces.Discrete) or space == self.action.space:
            return self
        return Model(self.observation_space, space, self.network, **self.options)

    def require_fit(self, group: Group, who: str = "The policy", env: str = "the env") -> None:
        """Raises unless this model can read the group's observations and give its actions."""
        theirs = group.obs.space
        if (
            self._obs_keys
            and isinstance(theirs, spaces.Dict)
            and set(map(plain_key, self._obs_keys)) <= set(map(plain_key, theirs.spaces))
        ):
            theirs = select(theirs, self._obs_keys)
        if not same_form(theirs, self.obs.space):
            field = first_difference(self.obs.space, theirs, "obs")
            raise UsageError(f"{who} is for observations {self.obs.space}, but {env} gives {group.obs.space}.{field}")
        if to_json(group.action.space) != to_json(self.action.space):
            raise UsageError(f"{who} is for actions {self.action.space}, but {env} takes {group.action.space}.")

    def same_as(self, other: "Model") -> bool:
        return self is other or (
            (self.network, self.options) == (other.network, other.options)
            and same_form(self.obs.space, other.obs.space)
            and self.action.space == other.action.space
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Model, **self.options), (self.observation_space, self.action.space, self.network)
