"""Mistakes in an algorithm of the user's, each refused with its cause."""

from collections.abc import Mapping
from typing import Any

from canter.errors import UsageError, require_count
from canter.learn.backend.deferred import jnp
from canter.learn.interface.algorithm import Algorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.interface.trainable import Module, Trainable
from canter.learn.update.critic_inputs import CriticInputs
from canter.nets.ops import Tensor


def checked_actor(specs: Any, algorithm: Algorithm, critic: CriticInputs) -> str:
    """Checks what `networks` has returned, and gives the name of the one that acts."""
    who = f"{type(algorithm).__name__}.networks"
    if not (isinstance(specs, dict) and all(isinstance(spec, Trainable) for spec in specs.values())):
        raise UsageError(f"{who} must return a dict of canter.Trainable, not {specs!r}.")
    acts = "actor_critic" if isinstance(algorithm, OnPolicyAlgorithm) else "actor"
    for name, spec in specs.items():
        require_count(f"The count of {name!r}", spec.count)
        require_count(f"The every of {name!r}", spec.every)
        is_module = isinstance(spec.kind, Module) and not isinstance(spec.kind, type)
        if not is_module and spec.kind not in (acts, "critics", "value", "coefficient"):
            raise UsageError(
                f"The kind of {name!r} must be {acts!r}, 'critics', 'value', 'coefficient' or an object with "
                f"init(rng, sizes) and apply(params, inputs), not {spec.kind!r}."
            )
        if spec.heads and spec.kind != "actor_critic":
            raise UsageError(f"Only an actor-critic has heads, and {name!r} is not one. Make each a Trainable.")
    actors = [name for name, spec in specs.items() if spec.kind == acts]
    if len(actors) != 1 or "target" in specs or (acts == "actor_critic" and actors != ["policy"]):
        which = "actor" if acts == "actor" else "actor_critic, called 'policy'"
        raise UsageError(f"{who} must have just one {which}, and nothing called 'target'.")
    if critic.size and all(spec.kind in ("actor", "coefficient") for spec in specs.values()):
        raise UsageError(f"critic_keys names fields for a critic, and {who} has none beside its actor.")
    return str(actors[0])


def checked_loss(result: Any, who: str, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
    """What a loss has returned: a scalar, and a scalar for each metric."""
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
        came = f"{loss.dtype} of shape {loss.shape}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise UsageError(f"{who} must return a scalar, or a scalar and a dict of metrics, not {came}. Take its mean.")
    if not isinstance(metrics, Mapping):
        raise UsageError(f"{who} must return its metrics as a dict, not as a {type(metrics).__name__}.")
    for key, metric in metrics.items():
        if jnp.shape(metric) not in ((), (len(batch.action),)):
            raise UsageError(f"{who} must give {key!r} as a scalar or one number a row, not {jnp.shape(metric)}.")
    floats = {key: jnp.asarray(metric, jnp.float32) for key, metric in metrics.items()}
    return loss, {key: batch.mean(metric) if metric.ndim else metric for key, metric in floats.items()}
