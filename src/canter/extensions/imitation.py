"""Starts a policy as a clone of its demonstrations, and lets go of them as the policy improves."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from canter.data.group import REWARD
from canter.datasets.dataset import Dataset
from canter.datasets.held_out import HeldOut
from canter.datasets.steps import Steps
from canter.errors import UsageError
from canter.extensions import demonstrations
from canter.extensions.demonstrations import Demonstrations
from canter.learn.backend.device import find_devices
from canter.learn.cloning import clone
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.learn.sources.replay import Replay
from canter.learn.sources.source import Source
from canter.learn.terms import LossTerm
from canter.learn.update.normalizer import loosened
from canter.score.verdicts import standard_error
from canter.train.control import Control
from canter.train.extension import Feature
from canter.train.progress import Progress
from canter.train.referee import Referee
from canter.train.runner import Runner

log = logging.getLogger("canter")

_MOST_ERROR_LEFT = 0.9  # Of an untrained policy's, on held-out episodes.
_FIRST_WEIGHT, _LAST_WEIGHT, _SLOWING = 2.0, 0.003, 10
_UPDATES_TO_DECAY, _UPDATES_ONCE_AHEAD, _DECAYED_BY = 10_000, 1_500, 0.5


def _imitation_loss(actor: Any, batch: Any) -> Any:
    return actor.imitation_loss(batch.obs, batch.action).mean()


class Imitation(Feature):
    """Pretrains by behaviour cloning, and then keeps a cloning loss with a falling weight."""

    name = "imitation"

    def __init__(self, runner: Runner, referee: Referee) -> None:
        self._runner, self._run, self._policies = runner, runner.run, runner.policies
        self._demonstrations = None if runner.run.demonstrations is None else Demonstrations(runner)
        self._decay = 0.0  # 0 at the full weight, and 1 at none.
        self._source: Source | None = None
        self._teachers_returns: Sequence[float] = ()
        self._is_prepared = False

    def state(self) -> Mapping[str, Any]:
        return {"decay": self._decay}

    def restore(self, state: Any) -> None:
        self._decay = float(state["decay"])

    @property
    def weight(self) -> float:
        return 0.0 if self._decay >= 1 else float(_FIRST_WEIGHT * (_LAST_WEIGHT / _FIRST_WEIGHT) ** self._decay)

    def start(self, control: Control) -> None:
        if self._demonstrations is None and self.weight:
            raise UsageError("This run learns from demonstrations, which are not stored. Pass them (--demonstrations).")

    def before_round(self, control: Control) -> None:
        if self._is_prepared or self._demonstrations is None:
            return
        policies = self._policies
        new = [name for name in policies.group_of if name in policies.learners and not policies.state(name).transitions]
        if new or self.weight:
            steps = int(demonstrations.SHARE_TO_RECORD * (control.settings.total_steps or 1e9))
            steps = min(max(steps, demonstrations.LEAST_STEPS), demonstrations.MOST_STEPS)
            dataset = self._demonstrations.get(steps, control.countdown.seconds_left())
            with self._runner.timings.measure("learning"), policies.all_or_nothing(new):
                self._source, self._teachers_returns = control.source_of(dataset), dataset.returns
                is_cloned = bool(new) and self._pretrain(new, dataset, self._demonstrations)
            if is_cloned:
                self._runner.best.nominate()
        self._is_prepared = True

    def _pretrain(self, names: Sequence[str], dataset: Dataset, given: Demonstrations) -> bool:
        """Returns whether the policies are now clones."""
        run, population = self._run, self._policies.populations[0]
        held_out, steps = given.split() if len(dataset) >= demonstrations.LEAST_STEPS else (None, dataset.steps)
        has_replay = isinstance(run.algorithm, OffPolicyAlgorithm)
        rows = min(
            demonstrations.MOST_ROWS_SAMPLED, math.ceil(run.algorithm.buffer_size / 4) if has_replay else math.inf
        )
        for name in names:
            sample = given.start_statistics(name, int(rows))
            # The demonstrations lack any reward terms, such as costs.
            if has_replay and REWARD in steps.outputs and not self._runner.terms("reward_terms"):
                population.fill_replay(name, dataset.steps.take(sample))
        if run.start_from:
            return False
        is_cloned = self._clone(names, steps, held_out)
        self._decay = 0.0 if is_cloned else 1.0
        if not is_cloned:
            self._let_go(is_ahead=False)
        return is_cloned

    def _clone(self, names: Sequence[str], steps: Steps, held_out: HeldOut | None) -> bool:
        """Returns whether there was anything to copy. Imitating noise would only hold a policy back."""
        policies, population = self._policies, self._policies.populations[0]
        untaught, before = {name: policies.state(name).arrays for name in names}, policies[names[0]]
        clone(population, names, steps, policies.groups[0], find_devices(self._run.device), self._runner.timings)
        if held_out is None or held_out.error(policies[names[0]]) <= _MOST_ERROR_LEFT * held_out.error(before):
            return True
        log.info("The demonstrations' actions cannot be told from what the policy observes, so it does not copy them.")
        for name, arrays in untaught.items():
            population.change(name, arrays=arrays)
        return False

    def loss_terms(self) -> Mapping[str, LossTerm]:
        if self._source is None:
            return {}
        # A clone moves slowly while critics of its own know nothing.
        has_critics = len(self._policies.populations[0].learner.specs) > 1
        rate = 1 / (1 + _SLOWING * self.weight * has_critics)
        return {"cloning": LossTerm(self._source, _imitation_loss, self.weight, rate)}

    def after_round(self, progress: Progress) -> Mapping[str, float]:
        """The weight falls as the critic learns, and soon once the policy is clearly ahead of its teacher."""
        if self.weight:
            ours, theirs = self._runner.history.returns, self._teachers_returns
            noise = math.hypot(standard_error(ours), standard_error(theirs))
            is_ahead = math.isfinite(noise) and statistics.fmean(ours) - statistics.fmean(theirs) > 2 * noise
            step = progress.metrics.get("updates", 0) / (_UPDATES_ONCE_AHEAD if is_ahead else _UPDATES_TO_DECAY)
            self._decay = min(max(self._decay + step, self._runner.clock.progress / _DECAYED_BY), 1.0)
            if is_ahead or not self.weight:
                self._let_go(is_ahead)
        return {"imitation_weight": self.weight}

    def _let_go(self, is_ahead: bool) -> None:
        """Frees an off-policy learner of the teacher's statistics and, if it is ahead, of the teacher's steps."""
        population, algorithm = self._policies.populations[0], self._run.algorithm
        if not isinstance(algorithm, OffPolicyAlgorithm):
            return
        for name, state in list(population.states.items()):
            population.change(name, moments=loosened(state.moments, state.transitions))
            # An n-step return is that of the player who took the steps, so a worse teacher's would bias the values.
            if is_ahead and algorithm.n_steps > 1 and isinstance(state.source, Replay):
                own = state.transitions - demonstrations.TRANSITIONS_AT_START
                state.source.buffer.drop_first(state.source.buffer.added - own)
