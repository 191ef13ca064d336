"""Dense layers and the LSTM.

A layer has `init(rng)`, which gives its parameters, and `bind(ops, params)`, which looks them up
once and gives a function of its input. Inputs may have any leading axes. So may the parameters,
which is how a stack of policies acts in one call.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from canter.nets.activations import ACTIVATIONS
from canter.nets.network import Network
from canter.nets.ops import Ops, Params, Tensor

Function = Callable[[Tensor], Tensor]

HIDDEN_GAIN = math.sqrt(2)


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> Tensor:
    """A random matrix with orthonormal rows or columns, times `gain` (Saxe et al., 2013)."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32))
    q *= np.copysign(gain, r.diagonal())
    return np.ascontiguousarray(q if rows >= columns else q.T)


def dense_params(rng: np.random.Generator, name: str, inputs: int, outputs: int, gain: float = HIDDEN_GAIN) -> Params:
    return {f"{name}/w": orthogonal(rng, inputs, outputs, gain), f"{name}/b": np.zeros(outputs, np.float32)}


def dense(ops: Ops, params: Params, name: str, x: Tensor) -> Tensor:
    w = params[f"{name}/w"]
    return ops.multiplier(w)(x, w) + params[f"{name}/b"]


def standardised(ops: Ops, x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """Zero mean and unit variance over the last axis: layer normalisation (Ba et al., 2016) before its gain."""
    centred = x - x.sum(-1, keepdims=True) / x.shape[-1]
    return centred / ops.xp.sqrt((centred * centred).sum(-1, keepdims=True) / x.shape[-1] + epsilon)


class MLP:
    """Hidden layers, then a linear one of `outputs` units if that is not None."""

    def __init__(
        self, name: str, inputs: int, network: Network, outputs: int | None = None, output_gain: float = 1.0
    ) -> None:
        self._name, self._network, self._outputs, self._output_gain = name, network, outputs, output_gain
        self._widths: Sequence[int] = (inputs, *network.hidden)

    def init(self, rng: np.random.Generator) -> Params:
        params: Params = {}
        for depth, (inputs, width) in enumerate(itertools.pairwise(self._widths)):
            params |= dense_params(rng, f"{self._name}/{depth}", inputs, width)
            if self._network.layer_norm:
                params[f"{self._name}/{depth}/gain"] = np.ones(width, np.float32)
        if self._outputs is not None:
            params |= dense_params(rng, f"{self._name}/out", self._widths[-1], self._outputs, self._output_gain)
        return params

    def layers(self, params: Params) -> list[tuple[Tensor, Tensor]]:
        """The weights and bias of each layer, the linear one included."""
        depths: list[int | str] = list(range(len(self._network.hidden)))
        if self._outputs is not None:
            depths.append("out")
        return [(params[f"{self._name}/{depth}/w"], params[f"{self._name}/{depth}/b"]) for depth in depths]

    def bind(self, ops: Ops, params: Params) -> Function:
        layers = self.layers(params)
        times, activation = ops.multiplier(layers[0][0]), ACTIVATIONS[self._network.activation](ops)
        out_w, out_b = (None, None) if self._outputs is None else layers.pop()
        hidden = [(w, b, params.get(f"{self._name}/{depth}/gain")) for depth, (w, b) in enumerate(layers)]

        def forward(x: Tensor) -> Tensor:
            for w, b, gain in hidden:
                x = times(x, w) if gain is None else standardised(ops, times(x, w)) * gain
                x += b
                x = activation(x)
            return x if out_w is None else times(x, out_w) + out_b

        return forward


class LSTM:
    """Hochreiter and Schmidhuber (1997). Its state is its output and its cell, each `[..., units]`."""

    def __init__(self, name: str, inputs: int, network: Network) -> None:
        self._name, self._inputs, self._layer_norm = name, inputs, network.layer_norm
        self.units, self.prefix, self.recurrent = network.memory or 0, f"{name}/", f"{name}/recurrent"

    def init(self, rng: np.random.Generator) -> Params:
        gates = 4 * self.units
        params = dense_params(rng, self._name, self._inputs, gates, 1.0)
        params[self.recurrent] = orthogonal(rng, self.units, gates, 1.0)
        if self._layer_norm:
            params[f"{self._name}/gain"] = np.ones(gates, np.float32)
            params[f"{self._name}/cell_gain"] = np.ones(self.units, np.float32)
        return params

    def bind(self, ops: Ops, params: Params) -> tuple[Function, Callable[..., tuple[Tensor, Tensor]]]:
        """`project(x)`, which needs no state and so can take a whole sequence, and `step(projected, output, cell)`."""
        xp, n = ops.xp, self.units
        w, b, recurrent = (params[f"{self._name}/{part}"] for part in ("w", "b", "recurrent"))
        gain, cell_gain = params.get(f"{self._name}/gain"), params.get(f"{self._name}/cell_gain")
        # sigmoid(x) = tanh(x / 2) / 2 + 1 / 2, so one tanh serves all four gates, and nothing can overflow.
        halves = np.repeat(np.array([0.5, 0.5, 0.5, 1.0], np.float32), n)
        shifts, times = 1 - halves, ops.multiplier(w)

        def step(projected: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
            gates = projected + output @ recurrent
            gates = gates if gain is None else standardised(ops, gates) * gain + b
            admit, keep, emit, candidate = ops.split(xp.tanh(gates * halves) * halves + shifts, 4)
            cell = keep * cell + admit * candidate
            return emit * xp.tanh(cell if gain is None else standardised(ops, cell) * cell_gain), cell

        return (lambda x: times(x, w) + b if gain is None else times(x, w)), step
