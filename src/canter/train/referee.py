"""Plays the evaluations that a run takes by itself, as against those that the user calls for."""

from typing import Any

from canter.errors import warn
from canter.score.evaluation import Evaluation
from canter.score.evaluator import Evaluator
from canter.score.objective import Objective, objective_for
from canter.score.players import Players
from canter.store.run import Purpose
from canter.train.runner import Runner

EPISODE_STEPS = 50
"""Starting an episode takes as long as about this many steps."""


class Referee:
    """Plays copies of the training env, so that `eval_env` stays held out. With `eval_every` it plays that one.

    Attributes:
        steps_played: What its evaluations have cost so far, in steps.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner, self._run, self._resources = runner, runner.run, runner.resources
        self._has_failed = self._has_warned = False
        self.steps_played = 0

    @property
    def is_allowed(self) -> bool:
        """Whether it may play. Its envs are on this machine, so it would keep a cluster waiting."""
        run, envs = self._run, self._resources.envs
        if run.eval_every is not None:
            return bool(run.eval_every)
        return run.env is not None and not self._has_failed and (envs is None or envs.is_local)

    @property
    def has_same_task(self) -> bool:
        """Whether its envs pose the task that the user wants the policy judged on."""
        return bool(self._run.eval_every) or not self._resources.changes.may_have_changed_task

    def warn_of_other_task(self) -> None:
        if not self._has_warned:
            self._has_warned, names = True, ", ".join(self._resources.changes.may_have_changed_task)
            warn(
                f"The calls of {names} may have changed the envs, and cannot be repeated in new ones. So the run does "
                "not evaluate itself, and its last weights count as its best. Use set_attr, or set eval_every."
            )

    def play(
        self, players: Players, episodes: int, objective: Objective | None = None, **rules: Any
    ) -> Evaluation | None:
        """Returns None if an evaluation that nobody asked for fails. The run then goes on without any."""
        runner, is_optional = self._runner, not self._run.eval_every
        evaluator: Evaluator = self._resources.evaluator_of_training_env() if is_optional else self._resources.evaluator
        rules = {"purpose": Purpose.CHOOSING, "is_optional": is_optional} | rules
        before = evaluator.steps_played + EPISODE_STEPS * evaluator.episodes_played
        try:
            with runner.timings.measure("evaluating"):
                rules["lineup"] = runner.policies.lineup_to_evaluate(rules.get("lineup"), self._run.eval_lineup)
                return (objective or objective_for(self._run)).evaluate(evaluator, players, episodes, **rules)
        except Exception as error:
            if not is_optional:
                raise
            self._has_failed = True
            evaluator.close()
            warn(
                f"The run could not evaluate itself ({type(error).__name__}: {error}). It goes on without, and its "
                "last weights count as its best. If the env cannot be opened once more, set eval_every: the training "
                "envs are then closed for each evaluation."
            )
            return None
        finally:
            self.steps_played += evaluator.steps_played + EPISODE_STEPS * evaluator.episodes_played - before
