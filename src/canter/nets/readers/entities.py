"""How the default encoder reads sets and graphs, and how an action picks one of their entities. Nothing is padded."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import GraphInstance

from canter.data.layout import Sets
from canter.data.ragged import Array, Field, Ragged
from canter.nets.actions.distributions import ILLEGAL
from canter.nets.layers import MLP, Function, dense, dense_params, standardised
from canter.nets.network import Network
from canter.nets.ops import Ops, Params, Tensor
from canter.nets.readers.dense import Numbers, Scaling, flat_reader

_WIDTH, _HEADS = 64, 4
_ELEMENT_NETWORK = Network(hidden=(_WIDTH, _WIDTH), activation="relu")
_RESIDUAL_GAIN = 0.5

QUERY_SIZE = _WIDTH + 1
"""The actor's outputs for a pointer: a vector to compare with each entity, and a number to add to every score."""


class Entities(NamedTuple):
    """A vector `[E, width]` for each element of B sets."""

    vectors: Tensor
    sets: Ragged

    def pooled(self, ops: Ops) -> Tensor:
        """`[B, 2 * width + 1]`: each set's mean, maximum and number (Zaheer et al., 2017)."""
        xp, count = ops.xp, self.sets.lengths.astype(np.float32)[:, None]
        mean = ops.segment_sum(self.vectors, self.sets) / xp.maximum(count, 1.0)
        return xp.concatenate([mean, ops.segment_max(self.vectors, self.sets), xp.log1p(count)], -1)


def point(ops: Ops, query: Tensor, entities: Entities, actions: int) -> Tensor:
    """`[B, actions]`: the score of each set's entities in order (Vinyals et al., 2015), and `ILLEGAL` past its end.

    An empty set offers action 0, so that it has a value.
    """
    xp, sets, places = ops.xp, entities.sets, np.arange(actions, dtype=np.int32)
    scores = (ops.spread(query[:, 1:], sets) * entities.vectors).sum(-1) / math.sqrt(_WIDTH)
    scores = xp.concatenate([scores, np.zeros(1, np.float32)])  # So that there is one to take, if all sets are empty.
    is_present = places < sets.lengths[:, None]
    scores = xp.where(is_present, ops.take(scores, sets.offsets[:-1, None] + places), 0.0)
    return xp.where(is_present | (places == 0), scores + query[:, :1], ILLEGAL)


def attend(ops: Ops, query: Tensor, key: Tensor, value: Tensor, sets: Ragged) -> Tensor:
    """Scaled dot-product attention (Vaswani et al., 2017) within each set, on arrays `[E, heads, size]`.

    A set's elements lie together. So cut into blocks as long as the longest set, they need look only at their own block
    and the two beside it. That is a few matrix products, whose cost is E times that length.
    """
    xp, owners, length = ops.xp, ops.owners(sets), ops.longest(sets)
    elements = ops.count(owners)
    starts = xp.arange(0, elements, length)[:, None]
    queries, keys = starts + xp.arange(length), starts - length + xp.arange(3 * length)
    key_owners = xp.where((keys >= 0) & (keys < elements), ops.take(owners, keys), -1)
    is_same_set = ops.take(owners, queries)[:, None, :, None] == key_owners[:, None, None, :]
    scores = ops.take(query, queries).transpose(0, 2, 1, 3) @ ops.take(key, keys).transpose(0, 2, 3, 1)
    weights = ops.softmax(xp.where(is_same_set, scores / math.sqrt(query.shape[-1]), ILLEGAL))
    blocks = (weights @ ops.take(value, keys).transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    return ops.take(blocks.reshape(-1, *value.shape[1:]), xp.arange(elements))


class _Elements:
    """Reads the elements of a leaf of sets as flat vectors `[E, size]`."""

    def __init__(self, leaf: Sets, scaling: Scaling, name: str, network: Network) -> None:
        self._join = leaf.element.join
        self._parts = [flat_reader(part, scaling, name, network) for part in leaf.element.leaves]
        self.size = sum(part.size for part in self._parts)

    def init(self, rng: np.random.Generator) -> Params:
        return {name: array for part in self._parts for name, array in part.init(rng).items()}

    def samples(self, sets: Ragged) -> Iterator[tuple[str, Array]]:
        for part in self._parts:
            yield from part.samples(part.leaf.pick(sets.values))

    def changed(self, change: Callable[[Numbers, Field], Field], sets: Ragged) -> Ragged:
        """The sets, with `change(reader, values)` for the values of each part of an element."""
        values = {part.leaf.name: change(part, part.leaf.pick(sets.values)) for part in self._parts}
        return sets.with_values(self._join(values))

    def made_up(self, length: int) -> Any:
        return self._join({part.leaf.name: np.stack([part.made_up(0)] * length) for part in self._parts})

    def bind(self, ops: Ops, params: Params) -> Function:
        parts = [(part.leaf.pick, part.bind(ops, params)) for part in self._parts]
        return lambda sets: ops.xp.concatenate([read(pick(sets.values)) for pick, read in parts], -1)


class SetReader(Numbers):
    """A `Sequence`: a small network on each element, any layers of attention among them, and then pooling."""

    stackable = False

    def __init__(self, leaf: Any, scaling: Scaling, name: str, network: Network) -> None:
        super().__init__(leaf, "off")
        self._name, self.size = f"{name}/{leaf.name}", 2 * _WIDTH + 1
        self._elements = _Elements(leaf if isinstance(leaf, Sets) else leaf.parts["nodes"], scaling, name, network)
        self._mlp = MLP(self._name, self._elements.size, _ELEMENT_NETWORK)
        self._attention = [f"{self._name}/attention/{depth}" for depth in range(network.attention)]

    def init(self, rng: np.random.Generator) -> Params:
        params = self._elements.init(rng) | self._mlp.init(rng)
        for layer in self._attention:
            params |= dense_params(rng, f"{layer}/in", _WIDTH, 3 * _WIDTH)
            params |= dense_params(rng, f"{layer}/out", _WIDTH, _WIDTH, _RESIDUAL_GAIN)
            params |= dense_params(rng, f"{layer}/0", _WIDTH, _WIDTH)
            params |= dense_params(rng, f"{layer}/1", _WIDTH, _WIDTH, _RESIDUAL_GAIN)
        return params

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        return self._elements.samples(field)

    def shifted(self, statistics: Params, field: Field) -> Field:
        sets = self._elements.changed(lambda part, values: part.shifted(statistics, values), field)
        if not self._attention:
            return sets
        return Ragged(sets.values, sets.offsets, sets.shape, sets.stacked, np.zeros(sets.lengths.max(initial=1), bool))

    def prepare(self, ops: Ops, params: Params, field: Field) -> Field:
        return self._elements.changed(lambda part, values: part.prepare(ops, params, values), field)

    def made_up(self, length: int) -> Any:
        return self._elements.made_up(length)

    def bind(self, ops: Ops, params: Params) -> Function:
        embed = self.bind_entities(ops, params)
        return lambda field: embed(field).pooled(ops)

    def bind_entities(self, ops: Ops, params: Params) -> Callable[[Field], Entities]:
        read, mlp = self._elements.bind(ops, params), self._mlp.bind(ops, params)
        return lambda sets: self._attended(ops, params, mlp(read(sets)), sets)

    def _attended(self, ops: Ops, params: Params, x: Tensor, sets: Ragged) -> Entities:
        """Transformer layers that normalise first (Xiong et al., 2020), which need no warm-up."""
        for layer in self._attention:
            parts = ops.split(dense(ops, params, f"{layer}/in", standardised(ops, x)), 3)
            query, key, value = (part.reshape(-1, _HEADS, _WIDTH // _HEADS) for part in parts)
            x = x + dense(ops, params, f"{layer}/out", attend(ops, query, key, value, sets).reshape(-1, _WIDTH))
            x = x + dense(ops, params, f"{layer}/1", ops.relu(dense(ops, params, f"{layer}/0", standardised(ops, x))))
        return Entities(x, sets)


class GraphReader(SetReader):
    """A `Graph`: its nodes are read as a set's elements are, and pass messages (Gilmer et al., 2017) before pooling.

    Messages go both along an edge and against it, with weights for each way.
    """

    def __init__(self, leaf: Any, scaling: Scaling, name: str, network: Network) -> None:
        super().__init__(leaf, scaling, name, network)
        self._graphs = leaf
        self._edges: Any = _Elements(leaf.parts["edges"], scaling, name, network) if "edges" in leaf.parts else None
        self._rounds = [f"{self._name}/messages/{depth}" for depth in range(network.graph_layers)]

    def _as_sets(self, field: Field) -> Any:
        return field if isinstance(field, GraphInstance) else self._graphs.as_sets(field)

    def init(self, rng: np.random.Generator) -> Params:
        params = super().init(rng) | (self._edges.init(rng) if self._edges else {})
        for layer in self._rounds:
            params |= dense_params(rng, f"{layer}/node", _WIDTH, 2 * _WIDTH)
            params |= dense_params(rng, f"{layer}/edge", self._edges.size, 2 * _WIDTH) if self._edges else {}
            params |= dense_params(rng, f"{layer}/update", 3 * _WIDTH, _WIDTH, 1.0)
        return params

    def samples(self, field: Field) -> Iterator[tuple[str, Array]]:
        graphs = self._as_sets(field)
        yield from super().samples(graphs.nodes)
        yield from self._edges.samples(graphs.edges) if self._edges else ()

    def shifted(self, statistics: Params, field: Field) -> Field:
        nodes, edges, links = self._as_sets(field)
        edges = self._edges and self._edges.changed(lambda part, values: part.shifted(statistics, values), edges)
        return GraphInstance(super().shifted(statistics, nodes), edges, links)

    def prepare(self, ops: Ops, params: Params, field: Field) -> Field:
        nodes, edges, links = self._as_sets(field)
        edges = self._edges and self._edges.changed(lambda part, values: part.prepare(ops, params, values), edges)
        return GraphInstance(super().prepare(ops, params, nodes), edges, links)

    def made_up(self, length: int) -> Any:
        edges = self._edges and self._edges.made_up(length)
        return GraphInstance(super().made_up(length), edges, np.zeros((length, 2), np.int32))

    def bind_entities(self, ops: Ops, params: Params) -> Callable[[Field], Entities]:
        read_nodes, mlp = self._elements.bind(ops, params), self._mlp.bind(ops, params)
        read_edges = self._edges.bind(ops, params) if self._edges else None

        def embed(field: Field) -> Entities:
            nodes, edges, links = self._as_sets(field)
            x, edge_features = mlp(read_nodes(nodes)), read_edges(edges) if read_edges else None
            ends = links.values + ops.spread(nodes.offsets[:-1], links)[:, None]
            is_real = (ops.owners(links) < ops.count(links.offsets) - 1).astype(np.float32)[:, None]
            for layer in self._rounds:
                x = x + _news(ops, params, layer, standardised(ops, x), edge_features, ends, is_real)
            return self._attended(ops, params, x, nodes)

        return embed


def _news(ops: Ops, params: Params, layer: str, x: Tensor, edges: Tensor, ends: Tensor, is_real: Tensor) -> Tensor:
    """`[nodes, width]`: what one round of messages adds to each node. `ends` is `[edges, 2]`."""
    from_nodes = ops.split(dense(ops, params, f"{layer}/node", x), 2)
    from_edges = (0.0, 0.0) if edges is None else ops.split(dense(ops, params, f"{layer}/edge", edges), 2)
    sums = []
    for way in (0, 1):
        messages = ops.relu(ops.take(from_nodes[way], ends[:, way]) + from_edges[way]) * is_real
        sums.append(ops.index_sum(messages, ends[:, 1 - way], ops.count(x)))
    # Normalised together, so that the number of neighbours shows, and a hub's sum does not swamp the network.
    return ops.relu(dense(ops, params, f"{layer}/update", standardised(ops, ops.xp.concatenate([x, *sums], -1))))
