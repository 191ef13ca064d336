from collections.abc import Callable

from canter.data.ragged import Array

COLUMNS: int

def stepper(
    weights: Array,
    widths: Array,
    relu: bool,
    limit: float,
    players: Array,
    obs: Array,
    outs: Array,
    noise: Array,
    choices: Array,
    /,
) -> Callable[[int], None]: ...
