"""A user's callable or PyTorch module as a policy: calling it, and sending it to the workers."""

import contextlib
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from canter.data.ragged import Array, Ragged, Tree, map_tree
from canter.errors import UsageError


def sent_as_weights(obs: Any) -> Any:
    """Stands in for a callable that reaches the workers as a policy's weights do, so that it can change in a stream."""
    raise RuntimeError("The policy has not been sent.")


def pickled(value: Any, who: str, advice: str) -> Array:
    """`value` as it now is, in an array of bytes."""
    try:
        return np.frombuffer(bytearray(cloudpickle.dumps(value)), np.uint8)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(f"{who} cannot be sent to a worker: {error}. {advice}") from error


def batch_caller(policy: Callable[..., Any]) -> Callable[[Tree, Array | None], Any]:
    """A function of observations and their masks, which passes `mask=` on only if the policy has such a parameter."""
    torch = sys.modules.get("torch")
    is_module, wants_mask = torch is not None and isinstance(policy, torch.nn.Module), False
    with contextlib.suppress(ValueError):  # Some built-in functions have no signature.
        wants_mask = "mask" in inspect.signature(policy.forward if is_module else policy).parameters  # type: ignore[attr-defined]

    def call(obs: Tree, mask: Any) -> Any:
        return policy(obs, mask=mask) if wants_mask else policy(obs)

    return _ModuleCaller(torch, policy, call) if is_module else call


class _ModuleCaller:
    """Calls a PyTorch module without gradients, on tensors, and gives NumPy arrays back.

    A module may also be written to take NumPy arrays, as any other callable does. So its first call is made with those.
    """

    def __init__(self, torch: Any, module: Any, call: Callable[[Tree, Any], Any]) -> None:
        self._torch, self._call = torch, call
        self._like = next((param for param in module.parameters() if param.is_floating_point()), torch.zeros(0))
        self._takes_tensors: bool | None = None

    def __call__(self, obs: Tree, mask: Array | None) -> Any:
        with self._torch.no_grad():
            if self._takes_tensors is None:
                with contextlib.suppress(TypeError, AttributeError):
                    result, self._takes_tensors = self._call(obs, mask), False
                    return map_tree(self._array, result)
                self._takes_tensors = True
            if self._takes_tensors:
                obs, mask = map_tree(self._tensor, (obs, mask))
            return map_tree(self._array, self._call(obs, mask))

    def _tensor(self, field: Any) -> Any:
        if isinstance(field, Ragged):
            return field.with_values(map_tree(self._tensor, field.values), self._tensor(field.offsets))
        if field is None or field.dtype.kind not in "biuf":
            return field
        dtype = self._like.dtype if field.dtype.kind == "f" else None
        return self._torch.as_tensor(field, dtype=dtype, device=self._like.device)

    def _array(self, value: Any) -> Any:
        return value.numpy(force=True) if isinstance(value, self._torch.Tensor) else value
