"""`from_flax`. A Flax module is JAX already, so it runs as it is."""

from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from canter.data.layout import Layout
from canter.errors import UsageError, import_extra
from canter.nets.ops import NUMPY, Ops, Params, Tensor
from canter.nets.readers.module_encoder import ModuleEncoder, example_fields, module_dtype, require_features

_ROWS = 3
_IN_TRAINING_MODE = "Dropout and batch norm must not be in training mode, since acting and learning would then differ."


def from_flax(module: Any, frozen: bool = False, *, variables: Any = None) -> ModuleEncoder:
    """Makes an encoder of a Flax module, NNX or Linen, for `Network(encoder=...)`.

    `encoder.trained(policy)` gives a copy of an NNX module with the trained weights, or a Linen module's variables.

    Args:
        module: Maps a batch of observations, as JAX arrays nested as the space is, to features `[rows, features]`.
        frozen: Keep all its weights as they are. Otherwise its parameters are trained, and other variables kept.
        variables: Those to start a Linen module from. By default its own if it is bound, and otherwise new ones from
            the run's seed. An NNX module starts from the weights that it has.

    Raises:
        UsageError: When a `Trainer` is built, if the module cannot be served. The message names the layer.
    """
    if isinstance(module, import_extra("flax.linen", "from_flax").Module):
        module, bound = module.unbind() if module.scope else (module, None)
        return FlaxEncoder(partial(_Linen, module, bound if variables is None else variables), frozen)
    nnx = import_extra("flax.nnx", "from_flax")
    if not isinstance(module, nnx.Module) or variables is not None:
        raise UsageError(f"from_flax takes an NNX module, or a Linen module and its variables, not {module!r}.")
    return FlaxEncoder(partial(_NNX, nnx.clone(module)), frozen)


class FlaxEncoder(ModuleEncoder):
    """Acts in the caller by default, where JAX is loaded already."""

    needs_jax = True

    def __init__(self, trace: Callable[[Layout, bool], "_Traced"], frozen: bool) -> None:
        super().__init__(frozen)
        self._tracer = trace

    def _trace(self, layout: Layout) -> "_Traced":
        return self._tracer(layout, self._is_frozen)

    def _with_weights(self, layout: Layout, params: Params) -> Any:
        traced: Any = self.traced(layout)
        return traced.own_form(jax.tree.map(jnp.array, params))


class _Traced:
    """Implements `TracedModule`. Weights are named by their paths in the module's tree of variables."""

    def __init__(self, layout: Layout, is_frozen: bool, name: str) -> None:
        self._layout, self._example = layout, layout.join(jax.tree.map(jnp.asarray, example_fields(layout, _ROWS)))
        try:
            self._variables, trainable = self._first_variables(0)
            weights = _floats(self._variables)
            output = self._checked_call(weights)
        except UsageError:
            raise
        except Exception as error:
            is_training = type(error).__name__ in ("InvalidRngError", "ModifyScopeVariableError")
            cause = str(error).partition(" (https://")[0].rstrip(".") + ". " + _IN_TRAINING_MODE * is_training
            raise UsageError(f"{name} fails on a batch of {layout.space}: {cause}".rstrip()) from error
        require_features(output, _ROWS, name)
        self.frozen: Collection[str] = weights.keys() - (() if is_frozen else _floats(trainable).keys())
        cost = self._compiled.lower(weights, self._example).cost_analysis() or {}
        self.multiplications = int(cost.get("flops", 0)) // (2 * _ROWS)

    def init(self, rng: np.random.Generator, space: Any) -> Params:
        return jax.device_get(_floats(self._first_variables(int(rng.integers(1 << 31)))[0]))  # type: ignore[no-any-return]

    def apply(self, ops: Ops, params: Params, obs: Any) -> Tensor:
        if ops is not NUMPY and ops.xp is not jnp:
            raise NotImplementedError("a Flax module runs only in JAX")
        fields = {leaf.name: ops.xp.asarray(leaf.pick(obs), module_dtype(leaf)) for leaf in self._layout.leaves}
        if ops is not NUMPY:
            return self._call(params, self._layout.join(fields))
        # Rows are padded to a power of two, since in a turn-based game their number keeps changing.
        rows = len(next(iter(fields.values())))
        index = np.arange(1 << (rows - 1).bit_length()).clip(max=rows - 1)
        padded = self._layout.join({name: field[index] for name, field in fields.items()})
        with jax.default_device(jax.devices("cpu")[0]):
            return np.asarray(self._compiled(params, padded))[:rows]

    def _tree(self, params: Params) -> Any:
        return jax.tree.map_with_path(lambda path, leaf: params.get(_name(path), leaf), self._variables)

    @cached_property
    def _compiled(self) -> Any:
        return jax.jit(self._call)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def _first_variables(self, seed: int) -> tuple[Any, Any]:
        """The tree of all its variables, and that of its parameters alone."""
        raise NotImplementedError

    def _call(self, params: Params, obs: Any) -> Tensor:
        raise NotImplementedError

    def _checked_call(self, params: Params) -> Any:
        return jax.eval_shape(self._call, params, self._example)


class _Linen(_Traced):
    def __init__(self, module: Any, variables: Any, layout: Layout, is_frozen: bool) -> None:
        self._module = module
        self._given = variables if variables is None or "params" in variables else {"params": variables}
        super().__init__(layout, is_frozen, type(module).__name__)

    def _first_variables(self, seed: int) -> tuple[Any, Any]:
        variables = self._given or self._module.init(jax.random.key(seed), self._example)
        return variables, {"params": variables.get("params", {})}

    def _call(self, params: Params, obs: Any) -> Tensor:
        return self._module.apply(self._tree(params), obs)

    def own_form(self, params: Params) -> Any:
        return self._tree(params)


class _NNX(_Traced):
    def __init__(self, module: Any, layout: Layout, is_frozen: bool) -> None:
        from flax import nnx

        self._graph, self._state = nnx.split(module)
        super().__init__(layout, is_frozen, type(module).__name__)

    def _first_variables(self, seed: int) -> tuple[Any, Any]:
        from flax import nnx

        return self._state, nnx.filter_state(self._state, nnx.Param)

    def _call(self, params: Params, obs: Any) -> Tensor:
        return self.own_form(params)(obs)

    def _checked_call(self, params: Params) -> Any:
        """A layer in training mode changes its own state: it counts its random draws, or moves its averages."""
        from flax import nnx

        output = (module := self.own_form(params))(self._example)
        after = jax.tree.leaves(nnx.state(module))
        if len(after) != len(jax.tree.leaves(self._state)):
            raise UsageError(f"A call of {type(module).__name__} adds to its state. It must keep none between calls.")
        for (path, old), new in zip(jax.tree.leaves_with_path(self._state), after, strict=True):
            if not jnp.all(old == new):
                raise UsageError(f"A call changes {_name(path)!r}. {_IN_TRAINING_MODE} Call module.eval() first.")
        if isinstance(output, jax.Array) and not jnp.array_equal(output, module(self._example), equal_nan=True):
            raise UsageError(f"A call of {type(module).__name__} changes what the next gives. It must keep no state.")
        return output

    def own_form(self, params: Params) -> Any:
        from flax import nnx

        return nnx.merge(self._graph, self._tree(params))


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")


def _floats(tree: Any) -> Params:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): leaf for path, leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)}
