"""From a module to a `Program`, by `torch.export`, refusing what cannot be served."""

import copy
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.convert.pytorch.operations import OPERATIONS
from canter.convert.pytorch.program import Node, Program, Value
from canter.data.layout import Layout
from canter.errors import UsageError
from canter.nets.ops import NUMPY
from canter.nets.readers.module_encoder import example_fields, require_features

_ROWS_TRACED, _ROWS_CHECKED = 3, 5
_NO_GRAD = "wrap_with_set_grad_enabled"
_IRRELEVANT = ("device", "layout", "memory_format", "pin_memory", "non_blocking")
# For each operation that acts otherwise in training, the arguments that are all true or above 0 if it would.
_TRAINING_ONLY = {
    **dict.fromkeys(("dropout", "feature_dropout", "alpha_dropout"), ("p", "train")),
    "batch_norm": ("training",),
    "scaled_dot_product_attention": ("dropout_p",),
}


class _Wrapper(torch.nn.Module):
    """Takes the leaves of an observation, and gives them to the module as it expects them."""

    def __init__(self, module: torch.nn.Module, layout: Layout) -> None:
        super().__init__()
        self.module, self._layout = module, layout

    def forward(self, fields: list[torch.Tensor]) -> Any:
        obs = self._layout.join({leaf.name: field for leaf, field in zip(self._layout.leaves, fields, strict=True)})
        layers = sys.modules.get("stable_baselines3.common.torch_layers")
        if layers and isinstance(self.module, layers.BaseFeaturesExtractor):
            obs = _as_in_stable_baselines(obs, self.module._observation_space)
        return self.module(obs)


def _as_in_stable_baselines(obs: Any, space: Any) -> Any:
    """Channels first if the extractor was built for that, images divided by 255, and choices one-hot."""
    from stable_baselines3.common.preprocessing import preprocess_obs

    if isinstance(space, spaces.Dict):
        return {key: _as_in_stable_baselines(field, space[key]) for key, field in obs.items()}
    if obs.ndim == 4 and tuple(obs.shape[1:]) != space.shape:
        obs = obs.permute(0, 3, 1, 2)
    # Stable-Baselines3's buffers give a Discrete an axis of its own.
    return preprocess_obs(obs[:, None] if isinstance(space, spaces.Discrete) else obs, space)


def trace(module: torch.nn.Module, layout: Layout, is_frozen: bool) -> Program:
    wrapper, name = _Wrapper(module, layout), type(module).__name__
    fields = example_fields(layout, _ROWS_CHECKED)
    tensors = [torch.tensor(field, dtype=torch.int64 if field.dtype.kind == "i" else None) for field in fields.values()]
    before = copy.deepcopy(module.state_dict())
    expected = _run_once(wrapper, tensors, layout)
    changed = [path for path, now in module.state_dict().items() if not torch.equal(now, before.get(path, now + 1))]
    repeats = np.array_equal(expected, _run_once(wrapper, tensors, layout), equal_nan=True)
    if not is_frozen:
        _require_plain_gradients(wrapper, tensors)
    try:
        rows = [{0: torch.export.Dim.DYNAMIC}] * len(tensors)
        exported = torch.export.export(
            wrapper, ([tensor[:_ROWS_TRACED] for tensor in tensors],), dynamic_shapes=(rows,)
        )
    except Exception as error:
        raise UsageError(
            f"torch.export cannot make a graph of {name} for any number of rows. Most often its forward branches on a "
            f"tensor's values, or calls len(x) where x.shape[0] would do. It says: {str(error).strip().splitlines()[0]}"
        ) from error
    graph = exported.graph_module
    nodes = list(_nodes(graph, name))
    if changed or not repeats:  # Only now, since a layer in training mode has a clearer message.
        raise UsageError(
            f"A call of {name} changes {repr(changed[0]) if changed else 'what the next call gives'}. Its graph cannot "
            "keep state between calls: call module.eval(), or keep such state in a wrapper of the env."
        )
    [output] = graph.graph.output_node().args[0]
    program = Program(layout, nodes, output.name, [], {}, {}, {}, set(), _multiplications(graph) // _ROWS_TRACED)
    _add_inputs(program, exported, module, is_frozen)
    with np.errstate(all="ignore"):
        found = program.apply(NUMPY, program.weights, layout.join(fields))
    if found.shape != expected.shape or not np.allclose(found, expected, 1e-3, 1e-3 * abs(expected).max(), True):
        raise UsageError(
            f"The graph of {name} gives other features than {name} does. Does it keep state between calls?"
        )
    return program


def _run_once(wrapper: _Wrapper, tensors: list[torch.Tensor], layout: Layout) -> Any:
    """The module's own features, after checking their shape."""
    name, layers = type(wrapper.module).__name__, []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _, path=path: layers.append(_layer(name, path, type(layer))))
        for path, layer in wrapper.module.named_modules()
    ]
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            output = wrapper([tensor.clone() for tensor in tensors])
    except Exception as error:
        where = layers[-1] if layers else name
        raise UsageError(f"{name} fails on a batch of {layout.space}, at or after {where}: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
    require_features(output, _ROWS_CHECKED, name if len(layers) == 1 else f"{name}, which ends with {layers[-1]},")
    return output.numpy()


class _HookSpy(torch.overrides.TorchFunctionMode):
    """Notes whether a `forward` puts a hook on a tensor's gradient."""

    has_seen_hook = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_hook |= function is torch.Tensor.register_hook
        return function(*args, **kwargs or {})


def _require_plain_gradients(wrapper: _Wrapper, tensors: list[torch.Tensor]) -> None:
    """`torch.export` keeps only the forward pass, so a backward pass of the module's own would be lost."""
    with torch.enable_grad(), torch.random.fork_rng([]), _HookSpy() as spy:
        waiting = [wrapper([tensor.clone() for tensor in tensors]).grad_fn]
    has_hook = spy.has_seen_hook or any(layer._backward_hooks for layer in wrapper.modules())
    cause = "a hook on a gradient" if has_hook else None
    seen = set()
    while waiting:
        if (step := waiting.pop()) is None or step in seen:
            continue
        seen.add(step)
        waiting += [earlier for earlier, _ in step.next_functions]
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            cause = type(step).__name__.removesuffix("Backward")
        elif getattr(step, "_saved_scale_grad_by_freq", False):
            cause = "scale_grad_by_freq"
    if cause:
        raise UsageError(
            f"{type(wrapper.module).__name__} has a backward pass of its own ({cause}), which torch.export does not "
            "keep. Write it with detach(), as in x + (step(x) - x).detach() for a straight-through step."
        )


def _layer(module: str, path: str, kind: type | str) -> str:
    kind = kind.rpartition(".")[2] if isinstance(kind, str) else kind.__name__
    return f"layer {path!r} ({kind})" if path else f"{module}.forward"


def _add_inputs(program: Program, exported: Any, module: torch.nn.Module, is_frozen: bool) -> None:
    """Sorts the graph's inputs into observations, weights and constants."""
    tensors = exported.state_dict | exported.constants
    names = {
        id(tensor): name for name, tensor in reversed(module.state_dict(keep_vars=True).items())
    }  # Ties share one.
    state = module.state_dict(keep_vars=True)
    for spec in exported.graph_signature.input_specs:
        if spec.target is None:
            program.inputs.append(spec.arg.name)
            continue
        tensor, path = tensors[spec.target], spec.target.removeprefix("module.")
        array = tensor.detach().numpy().astype(_dtype(tensor.dtype))
        if path in state and array.dtype.kind == "f" and np.isfinite(array).all():  # A mask may hold infinities.
            program.sources[spec.arg.name] = name = names[id(state[path])]
            program.weights[name] = array
            if is_frozen or not state[path].requires_grad:
                program.frozen.add(name)
        else:
            program.constants[spec.arg.name] = array


def _nodes(graph: Any, module: str, given: Mapping[str, Any] = {}, prefix: str = "") -> Iterator[Node]:
    """`given` has the values of a nested graph's inputs, and `prefix` keeps its names apart."""

    def plain(arg: Any) -> Any:
        if isinstance(arg, torch.fx.Node):
            return given.get(arg.name) or Value(prefix + arg.name)
        if isinstance(arg, list | tuple):
            return list(map(plain, arg))
        return None if isinstance(arg, torch.dtype | torch.device | torch.memory_format | torch.layout) else arg

    for node in graph.graph.nodes:
        if node.op != "call_function" or (name := node.target.__name__.partition(".")[0]).startswith("_assert"):
            continue
        path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        layer, result = _layer(module, path.removeprefix("module").removeprefix("."), kind), node.meta.get("val")
        if name == _NO_GRAD:
            is_enabled, inner, *args = node.args
            inner, within = getattr(graph, inner.target), f"{prefix}{node.name}."
            inputs = [part.name for part in inner.graph.nodes if part.op == "placeholder"]
            values = dict(zip(inputs, plain(args), strict=True))
            yield from _nodes(inner, module, values, within)
            results = [values.get(part.name) or Value(within + part.name) for part in inner.graph.output_node().args[0]]
            yield Node(prefix + node.name, "alias" if is_enabled else "detach", [results], {}, None, layer)
            continue
        if name.endswith("__"):
            name = name.strip("_").removeprefix("i" if name in ("__iand__", "__ior__") else "")
        elif name.endswith("_"):
            _require_unshared(node, layer)
            name = name[:-1]
        _require_servable(node, name, layer)
        kwargs = {key: plain(arg) for key, arg in node.kwargs.items() if key not in (*_IRRELEVANT, "dtype")}
        dtype = _dtype(result.dtype) if isinstance(result, torch.Tensor) else None
        yield Node(prefix + node.name, name, plain(node.args), kwargs, dtype, layer)


def _require_servable(node: Any, name: str, layer: str) -> None:
    if name not in OPERATIONS:
        raise UsageError(f"{layer[0].upper()}{layer[1:]} uses the operation {name}, which from_torch does not support.")
    if name in _TRAINING_ONLY:
        arguments = dict(zip((argument.name for argument in node.target._schema.arguments), node.args, strict=False))
        if all((arguments | node.kwargs).get(flag) for flag in _TRAINING_ONLY[name]):
            _refuse_training_mode(layer)


def _refuse_training_mode(layer: str) -> None:
    raise UsageError(
        f"{layer[0].upper()}{layer[1:]} is in training mode, so it would give one observation other features in acting "
        "than in learning. Call module.eval() first, or use a layer norm in place of a batch norm."
    )


def _require_unshared(node: Any, layer: str) -> None:
    """An operation in place is run as if it made a new tensor. That is right if nothing reads the old one later."""
    if "BatchNorm" in layer:  # It counts its batches.
        _refuse_training_mode(layer)
    memory, is_earlier = node.meta["val"].untyped_storage()._cdata, True
    for other in node.graph.nodes:
        is_earlier &= other is not node
        value = other.meta.get("val")
        shares = is_earlier and isinstance(value, torch.Tensor) and value.untyped_storage()._cdata == memory
        if shares and any(user > node for user in other.users):
            raise UsageError(
                f"{layer[0].upper()}{layer[1:]} assigns to a part or a view of a tensor, which from_torch does not "
                "support. Build a new tensor with torch.where, torch.cat or masked_fill."
            )


def _multiplications(graph: Any) -> int:
    """Of the products whose cost is not just the number of their weights, for the rows that were traced."""

    def shape(node: Any) -> list[int]:
        return [side if isinstance(side, int) else side.node.hint for side in node.meta["val"].shape]

    total = 0
    for node in (node for inner in graph.modules() if hasattr(inner, "graph") for node in inner.graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name in ("linear", "conv1d", "conv2d"):
            total += math.prod(shape(node)) * math.prod(shape(node.args[1])[1:])
        elif name in ("matmul", "bmm", "mm", "baddbmm", "scaled_dot_product_attention"):
            total += math.prod(shape(node)) * shape(node.args[2 if name == "baddbmm" else 1])[-2:][0]
    return total


def _dtype(dtype: torch.dtype) -> Any:
    """As JAX has them: 32 bits wide."""
    return np.dtype(np.float32 if dtype.is_floating_point else bool if dtype is torch.bool else np.int32)
