"""Keeps the base policy as a run's best until a correction has beaten it, and says so if none has."""

from canter.diagnose.findings import Finding
from canter.score.evaluation import Evaluation
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.referee import Referee
from canter.train.runner import Runner


class Correction(Feature):
    """A new policy acts exactly as the rule does, with any gain and offset. So the weights of step 0 stand for that."""

    name = "correction"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._run, self._best, self._referee = runner.run, runner.best, referee
        self._last: Evaluation | None = None

    def start(self, control: Control) -> None:
        if not (control.steps or self._run.start_from) and self._referee.is_allowed:
            self._best.choose_unscored()

    def after_evaluation(self, evaluation: Evaluation) -> None:
        self._last = evaluation

    def finish(self, control: Control, error: BaseException | None) -> None:
        if error is not None or self._run.start_from or not (best := self._best.chosen) or best.steps:
            return
        rule = "base_policy (with its gain and offset)" if self._run.is_trimmed else "base_policy"
        message, advice = f"The run was too short to compare a correction with {rule}.", "Train for longer."
        if best.score and self._last:
            key = self._run.best_by
            ours, theirs = self._last.scores(key), best.score.evaluation.scores(key)
            count = min(len(ours), len(theirs))
            message = (
                f"No correction was shown to be better than {rule}. Over the same {count} episodes, the last one "
                f"scored {sum(ours[:count]) / count:.5g} and the rule {sum(theirs[:count]) / count:.5g}."
            )
            advice = ""
        best_is = "the rule with base_gain and base_offset" if self._run.is_trimmed else "the rule itself"
        control.conclude(Finding("rule_is_best", f"{message} So the best policy is {best_is}.", advice))
