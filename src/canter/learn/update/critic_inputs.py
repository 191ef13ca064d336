"""What the critics read and the actor does not: some fields of the observation, and the state of a whole env."""

from collections.abc import Iterator

import numpy as np

from canter.data.group import STATE
from canter.data.layout import Layout, Space
from canter.data.ragged import Array, Field
from canter.envs.state import unpack_states
from canter.learn.backend.jax_ops import JAX
from canter.learn.sources.experience import Experience
from canter.nets.model import Model
from canter.nets.network import Network
from canter.nets.ops import Params, Tensor
from canter.nets.readers.features import Features, Inputs


class CriticInputs:
    """Reads them with the default encoder. With neither, it adds nothing.

    Attributes:
        leaves: Those fields of the observation.
        state_names: The fields of the state. Unlike other inputs, they have a row for each distinct state, and the
            input `STATE` says which of those each row has.
        size: The number of features.
    """

    def __init__(self, model: Model, fields: Space | None = None, state: Space | None = None) -> None:
        private, self._state = (
            None if space is None else Layout(space, name) for space, name in ((fields, "obs"), (state, "state"))
        )
        network = Network(one_hot_up_to=model.network.one_hot_up_to, flatten_up_to=model.network.flatten_up_to)
        self._features = [
            Features("critic/inputs", one, network, model.normalize) for one in (private, self._state) if one
        ]
        self.leaves = private.leaves if private else []
        self.state_names = [leaf.name for leaf in self._state.leaves] if self._state else []
        self.size = sum(features.size for features in self._features)

    def init(self, rng: np.random.Generator) -> Params:
        return {name: array for features in self._features for name, array in features.init(rng).items()}

    def with_states(self, experience: Experience) -> Experience:
        """The same, with its states as arrays."""
        if self._state is None:
            return experience
        fields, index = unpack_states(self._state, experience.inputs[STATE])
        return experience._replace(inputs=experience.inputs | fields | {STATE: index})

    def samples(self, inputs: Inputs) -> Iterator[tuple[str, Array]]:
        for features in self._features:
            yield from features.samples(inputs)

    def shifted(self, statistics: Params, inputs: dict[str, Field]) -> dict[str, Field]:
        for features in self._features:
            inputs = features.shifted(statistics, inputs)
        return inputs

    def made_up_inputs(self) -> dict[str, Field]:
        return {name: field for features in self._features for name, field in features.made_up_inputs().items()}

    def __call__(self, params: Params, inputs: Inputs) -> list[Tensor]:
        """Features `[B, ...]` to put beside the critic's others."""
        return [features.bind(JAX, params)(inputs) for features in self._features]
