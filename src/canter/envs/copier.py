"""Copies of a user's rule, so that each episode can have its own."""

import io
import pickle
import random
from typing import Any

import cloudpickle
import numpy as np

_MOST_BYTES_TO_COPY = 1 << 20


class Copier:
    """Makes copies of a callable, with all that it closes over.

    They share its large arrays, and draw from one new generator for each of its own. Copies of those would repeat
    the same numbers in every episode.
    """

    def __init__(self, original: Any, entropy: list[int]) -> None:
        rng, self._shared, file = np.random.default_rng(entropy), dict[int, Any](), io.BytesIO()
        kinds = {
            np.random.Generator: np.random.default_rng,
            np.random.RandomState: np.random.RandomState,
            random.Random: random.Random,
        }

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(_, part: Any) -> int | None:
                if type(part) in kinds:
                    self._shared[id(part)] = kinds[type(part)](int(rng.integers(1 << 32)))
                elif isinstance(part, np.ndarray) and part.nbytes > _MOST_BYTES_TO_COPY:
                    self._shared[id(part)] = part
                return id(part) if id(part) in self._shared else None

        Pickler(file).dump(original)
        self._original, self._bytes = original, file.getvalue()  # While that lives, the ids of its parts are unique.

    def copy(self) -> Any:
        shared = self._shared

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: int) -> Any:
                return shared[key]

        return Unpickler(io.BytesIO(self._bytes)).load()
