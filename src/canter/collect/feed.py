"""The steps that one worker has taken and the caller has not yet handed out."""

from collections.abc import Sequence

import numpy as np

from canter.data.group import STATUS
from canter.data.trace import Trace, join_steps
from canter.envs.frame import READY

Stamp = tuple[int, ...]
"""The casting's number, then the version of each roster: equal stamps mean the same policies."""


class Feed:
    """Attributes:
    held: The number of steps in hand.
    stamp: Of the policies that took the oldest of them.
    told: The stamp that the worker has been told of, if any.
    asked: The stamp and time of the request that it is working on, if any.
    piece: How many steps to ask for at most, where a lost worker should not lose many.
    lives: How often it has been restarted.
    """

    def __init__(self) -> None:
        self._pieces: list[Sequence[Trace]] = []
        self.held = self.lives = 0
        self.piece = 1
        self.stamp: Stamp = ()
        self.told: Stamp | None = None
        self.asked: tuple[Stamp, float] | None = None

    def add(self, traces: Sequence[Trace], stamp: Stamp) -> None:
        """`traces` has one for each group."""
        if not self.held:
            self.stamp = stamp
        self._pieces.append(traces)
        self.held += traces[0].steps

    def take(self, steps: int) -> list[Trace]:
        traces = [join_steps(pieces) for pieces in zip(*self._pieces, strict=True)]
        held, self.held = self.held, self.held - steps
        self._pieces = [[trace.part(steps, held) for trace in traces]] if self.held else []
        return [trace.part(0, steps) for trace in traces] if self.held else traces

    def has(self, steps: int, stamp: Stamp) -> bool:
        """Whether it holds that many steps of the present casting."""
        return self.held >= steps and self.stamp[0] == stamp[0]

    def cut(self, columns: Sequence[slice]) -> None:
        """Truncates the episodes of each group's `columns` at the last step in hand."""
        cut = []
        for trace, own in zip(self._pieces[-1], columns, strict=True):
            chosen = np.zeros(trace.done.shape[1], bool)
            # An agent that awaits its turn has no observation to end on.
            chosen[own] = trace.inputs[STATUS][-1, own] == READY if STATUS in trace.inputs else True
            cut.append(trace.cut(chosen))
        self._pieces[-1] = cut
