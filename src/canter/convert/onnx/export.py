"""A policy's action as one ONNX model.

The network is recorded twice, on different numbers of rows. Whatever differs between the two follows that number.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from gymnasium.spaces import GraphInstance
from onnx import helper, numpy_helper

from canter.convert.onnx.ops import ONNX
from canter.convert.onnx.recording import Node, Recorded, Sizes
from canter.data.group import MASK, MEMORY
from canter.data.layout import Graphs, Sets
from canter.data.ragged import Array, Field, Ragged
from canter.errors import UsageError
from canter.nets.actions.head import Head
from canter.nets.model import Model
from canter.nets.ops import Params

_OPSET, _IR_VERSION = 19, 9
_ROWS = 2, 3
_BATCH = "batch"
_NEARLY_ONE = np.float32(1 - 1e-7)


class _Recording(NamedTuple):
    nodes: list[Node]
    inputs: list[Any]
    outputs: dict[str, Recorded]
    rows: Recorded


def to_onnx(model: Model, params: Params, masked: bool, deterministic: bool) -> Any:
    try:
        with np.errstate(all="ignore"):
            first, second = (_record(model, params, masked, deterministic, rows) for rows in _ROWS)
        nodes, constants = _merged(first, second)
    except (NotImplementedError, AttributeError, TypeError) as error:
        if model.network.encoder is None:
            raise
        cause = " ".join([f"{error}.", *getattr(error, "__notes__", ())])
        raise UsageError(f"This policy's encoder cannot be exported to ONNX: {cause}") from error
    nodes += [helper.make_node("Identity", [value.name], [name]) for name, value in first.outputs.items()]
    outputs = [_declared(name, value.example, _BATCH) for name, value in first.outputs.items()]
    graph = helper.make_graph(nodes, "policy", first.inputs, outputs, constants)
    versions = [helper.make_opsetid("", _OPSET)]
    exported = helper.make_model(graph, producer_name="canter", opset_imports=versions, ir_version=_IR_VERSION)
    onnx.checker.check_model(exported)
    return exported


def _declared(name: str, example: Array, first_axis: str) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(example.dtype)
    return helper.make_tensor_value_info(name, kind, [first_axis, *example.shape[1:]])


def _record(model: Model, params: Params, masked: bool, deterministic: bool, rows: int) -> _Recording:
    nodes: list[Node] = []
    declared, counts = [], []

    def given(name: str, example: Array, first_axis: str = _BATCH) -> Recorded:
        declared.append(_declared(name, example, first_axis))
        value = Recorded(nodes, name, example)
        if first_axis == _BATCH:
            counts.append(ONNX.count(value))
        return value

    def given_sets(name: str, leaf: Sets, sets: Ragged, offsets: Recorded | None = None) -> Ragged:
        parts = {
            part.name: given(f"{name}.{part.field_name}" if part.path else name, part.pick(sets.values), f"{name}.size")
            for part in leaf.element.leaves
        }
        if offsets is None:
            offsets = given(f"{name}.offsets", sets.offsets, f"{_BATCH}+1")
            counts.append(ONNX.count(offsets) - 1)
        return Ragged(leaf.element.join(parts), offsets)

    inputs: dict[str, Field] = model.features.made_up_inputs(rows, rows + 3)
    if model.frames.size:  # The features are of stacked fields, and the file takes them as the env gives them.
        inputs |= {leaf.name: np.zeros((rows, *leaf.shape), leaf.dtype) for leaf in model.obs.dense}
    names = {leaf.name: leaf.field_name for leaf in model.action.leaves}
    names = {key: name if key == name else f"action.{name}" for key, name in names.items()}
    taken = list(names.values())
    if masked:
        taken.append("mask")
    if model.memory_size:
        taken += ["state", "next_state"]
    for leaf in model.obs.leaves:
        name, field = f"obs.{leaf.field_name}" if leaf.field_name in taken else leaf.field_name, inputs[leaf.name]
        if isinstance(leaf, Graphs):
            examples, parts = leaf.as_sets(field), leaf.parts
            vertices = given_sets(f"{name}.nodes", parts["nodes"], examples.nodes)
            links = given_sets(f"{name}.edge_links", parts["edge_links"], examples.edge_links)
            edges = parts.get("edges") and given_sets(f"{name}.edges", parts["edges"], examples.edges, links.offsets)
            inputs[leaf.name] = GraphInstance(vertices, edges, links)  # type: ignore[arg-type]
        else:
            inputs[leaf.name] = given_sets(name, leaf, field) if isinstance(leaf, Sets) else given(name, field)
    if masked:
        inputs[MASK] = given("mask", np.ones((rows, model.head.choices), bool))
    if model.memory_size:
        inputs[MEMORY] = given("state", np.zeros((rows, model.memory_size), np.float32))
    (out, memory), head = model.bind(ONNX, params)(inputs), model.head
    noise = np.zeros((1, head.noises), np.float32) if deterministic else _noise(head, out)
    actions = model.chooser(inputs)(out, head.constant(np, params), noise)
    outputs: dict[str, Any] = {names[key]: action for key, action in actions.items()}
    return _Recording(nodes, declared, outputs | ({} if memory is None else {"next_state": memory}), counts[0])


def _noise(head: Head, out: Recorded) -> Any:
    """Drawn by the runtime."""
    like = out[:, np.zeros(head.noises, np.int64)]
    uniform = like.record("RandomUniformLike", [like], np.full(like.shape, 0.5, np.float32))
    return head.noise_from(np.minimum(uniform, _NEARLY_ONE))


def _merged(first: _Recording, second: _Recording) -> tuple[list[Any], list[Any]]:
    """The nodes and constants of one graph that serves any number of rows."""
    if [(node.operator, node.attributes) for node in first.nodes] != [(n.operator, n.attributes) for n in second.nodes]:
        raise NotImplementedError("its operations depend on the number of rows")
    nodes: list[Any] = []
    constants: list[Any] = []

    def constant(array: Array) -> str:
        constants.append(numpy_helper.from_array(array, f"%constant{len(constants)}"))
        return str(constants[-1].name)

    def computed(operator: str, *inputs: str) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"%sized{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def shape(one: Array, other: Array) -> str:
        per_row = np.where(one != other, one // _ROWS[0], 0)
        if ((one != other) & ((one != per_row * _ROWS[0]) | (other != per_row * _ROWS[1]))).any():
            raise NotImplementedError("it makes an array whose size depends on the number of elements in the sets")
        return computed("Add", computed("Mul", first.rows.name, constant(per_row)), constant(one * (one == other)))

    def merged_inputs(node: Node, other_node: Node) -> Iterator[str]:
        for one, other in zip(node.inputs, other_node.inputs, strict=True):
            if isinstance(one, str):
                yield one
            elif isinstance(one, Sizes) and isinstance(other, Sizes):
                sides, other_sides = np.array(one.sides, np.int64), np.array(other.sides, np.int64)
                free = sides != other_sides
                is_inferred = free.sum() <= (node.operator == "Reshape")
                yield constant(np.where(free, -1, sides)) if is_inferred else shape(sides, other_sides)
            elif np.array_equal(one, other):
                yield constant(np.asarray(one))
            else:
                one, other = np.asarray(one), np.asarray(other)
                row = one[tuple(slice(None if a == b else 1) for a, b in zip(one.shape, other.shape, strict=True))]
                if not ((one == row).all() and (other == row).all()):
                    raise NotImplementedError("it computes with the number of rows")
                yield computed("Expand", constant(row), shape(np.array(one.shape), np.array(other.shape)))

    for number, (node, other_node) in enumerate(zip(first.nodes, second.nodes, strict=True)):
        nodes.append(
            helper.make_node(node.operator, list(merged_inputs(node, other_node)), [f"%{number}"], **node.attributes)
        )
    return nodes, constants
