"""`from_torch`."""

import copy
from typing import Any

from canter.data.layout import Layout
from canter.errors import UsageError, import_extra
from canter.nets.ops import Params
from canter.nets.readers.module_encoder import ModuleEncoder, TracedModule


def from_torch(module: Any, frozen: bool = False) -> ModuleEncoder:
    """Makes an encoder of a PyTorch module, for `Network(encoder=...)`.

    It starts from the weights that the module has now. `torch.export` turns the module into a graph, which trains in
    JAX and acts in NumPy. `encoder.trained(policy)` gives a copy of the module with the trained weights.

    Args:
        module: Maps a batch of observations, as tensors nested as the space is, to features `[rows, features]`.
            A Stable-Baselines3 features extractor gets them preprocessed as it does there.
        frozen: Keep all its weights as they are. Otherwise those with `requires_grad` are trained.

    Raises:
        UsageError: When a `Trainer` is built, if a layer cannot be served. The message names it.
    """
    if not isinstance(module, import_extra("torch", "from_torch").nn.Module):
        raise UsageError(f"from_torch takes an instance of torch.nn.Module, not {module!r}.")
    for name, weight in module.named_parameters():
        if weight._backward_hooks and not frozen:  # A copy of the module would lose it without a word.
            raise UsageError(f"{name} has a hook on its gradient, which cannot be kept. Use detach() in forward.")
    return TorchEncoder(module, frozen)


class TorchEncoder(ModuleEncoder):
    """Holds a copy of the module, but leaves that behind when it is sent to a worker."""

    def __init__(self, module: Any, frozen: bool) -> None:
        super().__init__(frozen)
        self._module = copy.deepcopy(module).cpu().float()

    def _trace(self, layout: Layout) -> TracedModule:
        from canter.convert.pytorch.tracing import trace

        return trace(self._module, layout, self._is_frozen)

    def _with_weights(self, layout: Layout, params: Params) -> Any:
        import torch

        module = copy.deepcopy(self._module)
        module.load_state_dict({name: torch.tensor(array) for name, array in params.items()}, strict=False)
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": None}
