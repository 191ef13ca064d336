"""What a line of code calls, read from its bytecode. Tracing sees no calls of compiled functions."""

import dis
import inspect
from collections import defaultdict
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType
from typing import Any, NamedTuple

import numpy as np

_NAMES = "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME"
_COMPILED = BuiltinFunctionType, MethodDescriptorType, np.ufunc, type(np.concatenate)
_TRIVIAL = {"len", "isinstance"}


class Operands(NamedTuple):
    """What one line calls.

    Attributes:
        compiled: The names of the compiled functions among them.
        on_scalars: How many of its calls are of NumPy's elementwise functions, if it names no array or list.
    """

    compiled: tuple[str, ...] = ()
    on_scalars: int = 0


def operands_of(frame: FrameType) -> Operands:
    """For the line that the frame is about to run. No property or other code of the env is run to find them."""
    values, scopes = [], (frame.f_locals, frame.f_globals, frame.f_builtins)
    for name, *attributes in _chains(frame.f_code).get(frame.f_lineno, ()):
        value = next((scope[name] for scope in scopes if name in scope), None)
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)
        values.append(value)
    names = [_name_of(value) for value in values if issubclass(type(value), _COMPILED)]
    has_arrays = any(issubclass(type(value), np.ndarray | list | tuple | dict | property) for value in values)
    on_scalars = 0 if has_arrays else sum(type(value) is np.ufunc for value in values)
    return Operands(tuple(name for name in dict.fromkeys(names) if name not in _TRIVIAL), on_scalars)


def is_on_scalar(frame: FrameType) -> bool:
    """Whether the function that the frame has just entered was given a plain number as its first argument."""
    return issubclass(type(first_argument(frame)), int | float | np.number)


def first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _name_of(function: Any) -> str:
    module = "numpy" if type(function) is np.ufunc else getattr(function, "__module__", None)
    name: str = getattr(function, "__qualname__", function.__name__)
    return name if module in (None, "builtins", "io", "_io") else f"{module}.{name}"


@lru_cache(maxsize=256)
def _chains(code: CodeType) -> dict[int | None, list[list[str]]]:
    """By line, each name that the code loads, with the attributes that it then takes, as in `np.linalg.norm`."""
    chains: defaultdict[int | None, list[list[str]]] = defaultdict(list)
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_NAMES):
            loaded = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            for name in loaded:
                chains[instruction.positions and instruction.positions.lineno].append(chain := [name])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
        else:
            chain = []
    return chains
