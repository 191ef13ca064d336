"""What the rollout loop asks of whatever chooses actions."""

from abc import ABC, abstractmethod

import numpy as np

from canter.data.group import MASK
from canter.data.ragged import Array
from canter.envs.frame import Frame
from canter.errors import ContractError
from canter.nets.head import Head


class Actor(ABC):
    """Chooses the actions of one frame's N columns, and records what it chose.

    Attributes:
        inputs: `[N, ...]`, state of its own to record beside the observation. It is zeroed when an episode ends.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame, self.columns = frame, len(frame.reward)
        self.inputs: dict[str, Array] = {}

    @abstractmethod
    def begin(self, steps: int) -> None:
        """Prepares for a rollout of at most `steps`."""

    @abstractmethod
    def act(self, t: int) -> dict[str, Array]:
        """Each action leaf `[N, ...]` for the frame as it stands. The env may keep or change the arrays."""

    @abstractmethod
    def finish(self) -> dict[str, Array]:
        """The rollout's actions and extras, `[T, N, ...]`. Rows past an early end may hold anything."""

    def restart(self, columns: slice) -> None:
        """These columns' envs have been reset from outside the loop."""
        for state in self.inputs.values():
            state[columns] = 0

    def require_legal(self, head: Head) -> None:
        frame = self.frame
        stuck = ~head.has_legal(frame.inputs[MASK])
        if frame.group.take_turns:
            stuck &= frame.ready()
        if np.count_nonzero(stuck):
            place, agent = divmod(int(stuck.argmax()), len(frame.group.agents))
            who = f", agent {frame.group.agents[agent]!r}" if frame.group.take_turns else ""
            raise ContractError(
                f"env {frame.envs[place]}{who}: the action mask allows no action. "
                "End the episode there, or offer an action that does nothing."
            )
