"""`Extension`: the one way that a feature joins training. `docs/extensions.md` shows how to write one."""

from collections.abc import Mapping
from typing import Any

from canter.learn.terms import LossTerm, RewardTerm
from canter.score.evaluation import Evaluation
from canter.score.objective import Objective
from canter.train.control import Control
from canter.train.progress import Progress


class Extension:
    """Adds behaviour to a run. Every method is optional, and none is called while another runs.

    Attributes:
        name: Names its section of a checkpoint. By default it is the name of its class.
    """

    name: str = "Extension"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.name in (base.__name__ for base in cls.__mro__):  # No class has chosen a name.
            cls.name = vars(cls).get("name", cls.__name__)

    def start(self, control: Control) -> None:
        """Is called at the start of each call of `train`."""

    def before_round(self, control: Control) -> None:
        """Is called before each round is sampled. `control` can change the envs and the players, or stop the run."""

    def reward_terms(self) -> Mapping[str, RewardTerm]:
        """Returns the terms to add to the reward that the algorithm learns from, by name."""
        return {}

    def loss_terms(self) -> Mapping[str, LossTerm]:
        """Returns the terms to add to the actor's loss, by name."""
        return {}

    def after_evaluation(self, evaluation: Evaluation) -> None:
        """Is called after each of the run's own evaluations of the present policy."""

    def after_round(self, progress: Progress) -> Mapping[str, float] | None:
        """Is called after each round's update. It may return numbers, which join the round's metrics."""
        return None

    def finish(self, control: Control, error: BaseException | None) -> None:
        """Is called at the end of each call of `train`, with any error that ended it. The run is saved afterwards."""

    def state(self) -> Mapping[str, Any]:
        """Returns what a checkpoint must keep: numbers, text and arrays, in any lists, tuples, sets and dicts."""
        return {}

    def restore(self, state: Any) -> None:
        """Takes what `state` returned, when the run is loaded. It is not called if nothing was stored."""


class Feature(Extension):
    """One of canter's own extensions. Its constructor takes the `Runner`."""

    def objective(self) -> Objective | None:
        """Returns the objective that chooses the run's best policy, if this feature has its own."""
        return None

    def seconds_to_finish(self, control: Control, step_seconds: float) -> float:
        """Returns the time that a budget must leave for the end of the call, given what a step of training takes."""
        return 0.0


def phase_of(extension: Extension) -> str:
    """The phase that an extension's time counts in."""
    return "logging" if isinstance(extension, Feature) else "callbacks"
