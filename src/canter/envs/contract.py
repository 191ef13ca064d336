"""Reads what an env's `reset` and `step` return, and says how it breaks the API if it does."""

from typing import Any

import numpy as np

from canter.errors import ContractError

STEP_RESULT = ("obs", "reward", "terminated", "truncated", "info")


def name_env_in(error: Exception, env: int, doing: str) -> None:
    """Makes an exception say which env it came from, and leaves its type alone."""
    if isinstance(error, ContractError):
        error.args = (f"env {env}, {doing}: {error}",)
    else:
        error.add_note(f"Raised by env {env}, in {doing}.")


def call_reset(env: Any, seed: int | None, options: Any) -> Any:
    """`env.reset`, given only the arguments that are not None."""
    arguments = {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
    try:
        return env.reset(**arguments)
    except TypeError as error:
        for name in ("seed", "options"):
            if f"got an unexpected keyword argument '{name}'" in str(error):
                raise ContractError(
                    f"reset takes no {name}: define it as reset(self, seed=None, options=None)"
                ) from error
        raise


def require_flag(name: str, flag: Any) -> None:
    if np.size(flag) != 1:
        raise ContractError(f"{name}: expected True or False, got {flag!r}") from None


def as_reward(reward: Any) -> float:
    """A reward that is not a plain number, such as an array of shape `(1,)`."""
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ContractError(f"reward: expected one number, got {reward!r}")
    return float(array.item())


def unpack(result: Any, *names: str) -> Any:
    """`result`, if it has one part for each name."""
    if not isinstance(result, tuple | list) or len(result) != len(names):
        came = f"{len(result)} values" if isinstance(result, tuple | list) else f"one {type(result).__name__}"
        count, advice = len(result) if isinstance(result, tuple | list) else 1, ""
        if len(names) == len(STEP_RESULT) and count == len(names) + 1:
            advice = ". If the third is a cost, as in Safety-Gymnasium, return it in the info, as info['cost']"
        elif len(names) < len(STEP_RESULT) or count == len(names) - 1:
            advice = ". An env written for the old Gym API needs porting: see Gymnasium's migration guide"
        raise ContractError(f"expected ({', '.join(names)}), got {came}{advice}")
    return result
