"""Seeding for envs that draw on `np.random` or `random` and not on a generator of their own."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


@contextmanager
def seeded_globals(seed: int | None, *, borrowed: bool) -> Iterator[None]:
    """Seeds both global generators.

    In the user's own process they are `borrowed`: they get their state back unless the block drew on them.
    """
    if seed is None:
        yield
        return
    before: Any = (random.getstate(), np.random.get_state()) if borrowed else None
    random.seed(int(seed))
    np.random.seed(np.random.SeedSequence(int(seed)).generate_state(4))
    seeded = fingerprint() if borrowed else None
    try:
        yield
    finally:
        if borrowed and fingerprint() == seeded:
            random.setstate(before[0])
            np.random.set_state(before[1])


@contextmanager
def restoring_globals() -> Iterator[None]:
    """Gives both global generators their state back, whatever the block does to them."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def fingerprint() -> tuple[Any, ...]:
    """It changes whenever either generator is drawn on."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position
