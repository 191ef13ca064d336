"""One-sided SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each dense layer's gradient covariance.

A layer's inputs are correlated, and Adam, which scales each weight by itself, crawls along the directions in which
they vary least. In the rotated basis it scales each of those directions by itself.
"""

import numpy as np

from canter.learn.backend.compiled import State
from canter.learn.backend.deferred import jax, jnp
from canter.learn.backend.jax_ops import JAX, weight_gradient
from canter.machine import one_blas_thread
from canter.nets.ops import Params, Tensor
from canter.nets.packing import Packing

_MOST_INPUTS = 256  # A layer with more is left to plain Adam, since the cost of a basis grows with their cube.
_DECAY = 0.99  # Of the covariance, in each gradient step.


class Preconditioner:
    """Rotates a network's flat gradient for Adam, and rotates Adam's step back.

    It treats a layer's weights `[inputs, outputs]` and its bias, which follows them in the flat vector, as one matrix.

    Attributes:
        interval: The gradient steps for which one basis serves. A larger basis costs more, and so serves for longer.
    """

    def __init__(self, name: str, packing: Packing) -> None:
        self._basis, self._covariance = f"{name}/basis", f"{name}/covariance"
        self._pieces = Packing(_with_biases_as_rows(packing))
        sides = {key: shape[0] for key, shape in self._pieces.shapes.items() if key.endswith("/w+b")}
        self._identities = {key: np.eye(side, dtype=np.float32) for key, side in sides.items()}
        self._squares = Packing(self._identities)
        self.interval = max(sides.values(), default=1)

    def init(self) -> State:
        basis = self._squares.pack(self._identities)
        return {self._basis: basis, self._covariance: np.zeros_like(basis)}

    def rotated(self, state: State, gradient: Tensor) -> tuple[Tensor, State]:
        """Gives the gradient in the present basis, and the arrays of the state that it changes."""
        pieces, bases = self._pieces.unpack(gradient), self._squares.unpack(state[self._basis])
        products = self._squares.pack({key: pieces[key] @ JAX.stored(pieces[key].T) for key in bases}, jnp)
        pieces |= {key: basis @ pieces[key] for key, basis in bases.items()}
        return self._pieces.pack(pieces, jnp), {self._covariance: _DECAY * state[self._covariance] + products}

    def rotated_back(self, state: State, step: Tensor) -> Tensor:
        pieces, bases = self._pieces.unpack(step), self._squares.unpack(state[self._basis])
        return self._pieces.pack(pieces | {key: weight_gradient(one, pieces[key]) for key, one in bases.items()}, jnp)

    def refreshed(self, state: State, mean: str, square: str) -> State:
        """Finds each layer's new basis on the host, and carries Adam's two moments, with those names, over to it."""
        means, squares = (self._pieces.unpack(np.asarray(state[name])) for name in (mean, square))
        bases, covariances = (self._squares.unpack(np.asarray(state[name])) for name in (self._basis, self._covariance))
        with one_blas_thread():
            for key, old in bases.items():
                bases[key] = np.linalg.eigh(covariances[key]).eigenvectors.T
                change = bases[key] @ old.T
                means[key], squares[key] = change @ means[key], change**2 @ squares[key]
        changed = {mean: self._pieces.pack(means), square: self._pieces.pack(squares)}
        changed[self._basis] = self._squares.pack(bases)
        return state | jax.device_put(changed, state[self._covariance].sharding)  # type: ignore[no-any-return]


def _with_biases_as_rows(packing: Packing) -> Params:
    """Makes examples of the pieces of the flat vector. Those that are whole layers have names that end in `/w+b`."""
    pieces, names = dict[str, Tensor](), list(packing.shapes)
    for name, following in zip(names, [*names[1:], ""], strict=True):
        shape, layer = packing.shapes[name], name.rpartition("/")[0]
        is_layer = (name, following) == (f"{layer}/w", f"{layer}/b") and packing.shapes[following] == shape[1:]
        if is_layer and len(shape) == 2 and shape[0] <= _MOST_INPUTS:
            pieces[f"{layer}/w+b"] = np.empty((shape[0] + 1, shape[1]))
        elif not (name == f"{layer}/b" and f"{layer}/w+b" in pieces):
            pieces[name] = np.empty(shape)
    return pieces
