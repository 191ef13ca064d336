"""The user's callbacks, as the last extension of a call of `train`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from canter.train.control import Control
from canter.train.extension import Extension
from canter.train.logging import Logging
from canter.train.progress import Progress

Callback: TypeAlias = Callable[[Any, Progress], object]
"""Takes the `Trainer` and the round's progress. It stops the run by returning False."""


class Callbacks(Extension):
    """Calls each after every round. The round's row then goes to the loggers, with whatever they have added."""

    def __init__(self, trainer: object, callbacks: Sequence[Callback], logging: Logging, measure: Any) -> None:
        self._trainer, self._callbacks, self._logging, self._measure = trainer, list(callbacks), logging, measure

    def start(self, control: Control) -> None:
        self._control = control

    def after_round(self, progress: Progress) -> None:
        try:
            answers = [callback(self._trainer, progress) for callback in self._callbacks]
        finally:
            with self._measure("logging"):
                self._logging.send()
        if any(answer is False or answer is np.False_ for answer in answers):
            self._control.stop("callback")
