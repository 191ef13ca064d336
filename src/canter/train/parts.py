"""The parts of a run, wired together, and built again if canter chooses another algorithm or network."""

import contextlib
import dataclasses
import logging
import math
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from canter.choose import pace
from canter.choose.probe import Probe
from canter.choose.settings import first_choices, say, with_choices
from canter.collect.fixed_players import as_player
from canter.collect.weights import Lineup
from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.diagnose.monitor import Monitor
from canter.errors import ContractError, UsageError
from canter.learn.catalogue import ALGORITHMS
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.population import Population
from canter.policy import Policy
from canter.score.evaluation import Evaluation
from canter.score.evaluator import Evaluator
from canter.score.players import Players
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import MissingEnv
from canter.store.folder import RunFolder
from canter.store.run import Choice, Run
from canter.store.sharing import for_sharing
from canter.train import state
from canter.train.build import build_policies, build_populations, describe, resolve
from canter.train.callbacks.checkpoints import Checkpoints
from canter.train.callbacks.diagnosis import RunDiagnosis
from canter.train.callbacks.evaluations import Evaluations
from canter.train.callbacks.log import RunLog
from canter.train.clock import Clock, Scores, recall_counters, to_stored
from canter.train.interrupts import uninterrupted
from canter.train.league import League, plays_league
from canter.train.limits import Limits
from canter.train.offline import NoEnvs, OfflineEvaluations
from canter.train.sampling import TrainingEnvs
from canter.train.teaching import Teaching

log = logging.getLogger("canter")

_OF_THE_PACE = ("algorithm", "network", "num_envs", "rollout_steps")
_MOST_STEPS_TO_LOSE = 4096


class Parts:
    """Opens the envs and builds all the rest for them. If that fails, it leaves nothing open.

    Attributes:
        run: With a value for every setting.
        record: The run as `run.json` has it.
        name: Of this trainer, in the `lineage`.
    """

    def __init__(self, run: Run) -> None:
        run, source = resolve(run)
        history, self.name, self.timings = run._history, uuid.uuid4().hex, Timings()
        self.lineage, self._closing = dict(history.lineage), contextlib.ExitStack()
        self.folder = None if run.out is None else RunFolder(run.out)
        if self.folder:
            self.folder.require_free(history.run_id, self.lineage)
        self.clock, self.scores = clock, scores = recall_counters(run) if history.checkpoint else (Clock(), Scores())
        self.baseline = None if run.baseline is None else as_player("baseline", run.baseline)
        is_offline = isinstance(run.algorithm, OfflineAlgorithm)
        with self._closing as closing:
            self.envs: TrainingEnvs | NoEnvs = (
                NoEnvs(run, self.timings)
                if is_offline
                else TrainingEnvs(run, clock.steps, self.timings, run.algorithm.default_num_envs)
            )
            closing.callback(lambda: self.envs.close())
            groups = self.envs.groups
            run = first_choices(dataclasses.replace(run, num_envs=self.envs.num_envs), groups)
            self.policies = policies = build_policies(run, groups, self._populations(run, source), source)
            self.teaching, self.limits = Teaching(run, policies, scores, self.timings), Limits(run, groups, scores)
            policies.progress = clock.progress(run)
            policies.named(run.eval_lineup)  # A wrong name shows now.
            self.run = run = dataclasses.replace(run, _history=dataclasses.replace(run._history, checkpoint=None))
            self.record = describe(run, self.envs.workers)
            self._probe, self.monitor, self.league = Probe(), Monitor(), League(policies, clock, scores)
            self.league.note_game(run)
            self.diagnosis = RunDiagnosis(run, policies, clock, scores, self.monitor, self.score)
            self.evaluations = (OfflineEvaluations if is_offline else Evaluations)(
                run, clock, scores, policies, self.score, self.envs.fewest_episodes(), self.league
            )
            self.checkpoints = Checkpoints(policies, clock, scores, self.folder, self.write)
            self.checkpoints.recall(self.record)
            policies.outcomes = lambda: self.checkpoints.outcomes(self.run, best=False)
            self.log = RunLog(self.folder, self._metric_names(), run.loggers)
            closing.callback(self.log.close)
            self.envs.attach(run, policies, self.monitor, clock.steps)
            if not is_offline:
                size = f"{max(model.multiplications for model in policies.models):,}"
                log.info(
                    "Acting in the %s: an action takes about %s multiplications. act_in overrides this.",
                    self.envs.place,
                    size,
                )
            self.evaluator = closing.enter_context(contextlib.closing(self.new_evaluator(run)))
            if (run.eval_env is not None or run.eval_env_kwargs) and not isinstance(run.eval_env, MissingEnv):
                gone = {agent: None for agent, name in policies.default_lineup.items() if name not in policies}
                self.evaluator.require_fit(policies.players(), gone)  # Before any time is spent on training.
            if isinstance(self.baseline, Policy):
                self.baseline.require_fit(groups[0], "The baseline", "this env")
            self._closing = closing.pop_all()

    def _metric_names(self) -> list[str]:
        return [*self.policies.populations[0].learner.metrics, *self.more_metrics()]

    def more_metrics(self) -> dict[str, float]:
        """Those of the whole run, beside each policy's."""
        rating = self.scores.rating
        of_league = {"rating": math.nan if rating is None else rating} if self.run.self_play else {}
        return of_league | self.limits.metrics | self.teaching.metrics(self.policies)

    def teach(self, seconds: float | None) -> bool:
        """Whenever there may be new policies. Says whether there was anything to do."""
        if self.teaching.must_record:
            workers = self.envs.workers if self.envs.is_local else 1
            record = partial(self.teaching.record, self.run, self.policies, workers, seconds, self.envs.attributes)
            try:
                record()
            except Exception as error:
                if isinstance(error, UsageError | ContractError) or self.envs.is_altered:
                    raise
                self.envs.release()  # It may be a simulator that opens only once.
                record()
        return self.teaching.prepare(self.run, self.policies)

    def _populations(self, run: Run, source: Checkpoint | None = None) -> list[Population]:
        envs = self.envs
        return build_populations(run, envs.groups, source, envs.goal_env, self.timings, envs.reusable)

    @property
    def round_steps(self) -> int:
        return int(self.envs.num_envs * self.run.algorithm.rollout_steps)

    @property
    def can_rank(self) -> bool:
        """Whether a higher score means a better policy: it is a rating, or one learns against the same players."""
        run, policies = self.run, self.policies
        is_fixed = run.matchmaker is None and not self.envs.is_altered and run.has_env
        plays_itself = policies.groups[0].multi_agent and not run.eval_lineup
        return is_fixed and (plays_league(run) or (not plays_itself and len(policies.learners) == 1))

    @property
    def can_evaluate(self) -> bool:
        """Whether it may without being asked. Evaluations play on this machine, and would keep a cluster waiting."""
        return self.can_rank and self.envs.is_local and not isinstance(self.run.eval_env, MissingEnv)

    @property
    def can_confirm(self) -> bool:
        """Whether it may check the best policy's constraints on envs of its own, which pose the task that it learnt."""
        run, envs = self.run, self.envs
        is_same_task = run.matchmaker is None and not envs.is_altered and not isinstance(run.eval_env, MissingEnv)
        return bool(run.constraints and (run.eval_every or (run.eval_every is None and is_same_task and envs.is_local)))

    def save(self) -> None:
        can_rank = self.can_rank and not plays_league(self.run)  # Only an evaluation ranks a league's policies.
        self.checkpoints.save(self.run, can_rank=can_rank, can_evaluate=self.can_evaluate)

    def set_run(self, run: Run) -> None:
        self.run, self.record = run, describe(run, self.envs.workers)
        self.evaluator.run = run

    def choose_for_budget(self, seconds: float | None) -> None:
        """Before a run's first step. With a budget of time, it times a few steps, which count."""
        run, groups, unsettled = self.run, self.policies.groups, set(self.run._history.open)
        if self.clock.rounds:
            return
        if isinstance(self.envs, NoEnvs):
            say(run._history.choices)
            return
        seconds = run.total_time or seconds
        step_seconds = self.envs.time_steps(self.clock.tick) if seconds and unsettled & set(_OF_THE_PACE) else None
        if "algorithm" in unsettled:
            is_free = self.policies.is_as_built and not self.envs.is_altered and not run.critic_keys
            choice = pace.choose_algorithm(groups, step_seconds if is_free else None)
            if choice.value != "ppo":
                run = self._with_algorithm(choice.value)
            run = with_choices(run, {"algorithm": choice})
        if seconds and step_seconds and "rollout_steps" in unsettled:
            run = with_choices(run, pace.shorter_round(run, seconds, step_seconds))
        say(run._history.choices)
        self._adopt(with_choices(run, {}, _OF_THE_PACE))

    def _with_algorithm(self, name: str) -> Run:
        """An off-policy learner sees more of each episode with few envs: one for each worker."""
        run, algorithm = self.run, ALGORITHMS[name]()
        if "num_envs" in run._history.open:
            run, workers = dataclasses.replace(run, num_envs=None), max(self.envs.workers, 1)
            self.timings.seconds.update(self.envs.timings().seconds)
            self.envs.close()
            self.envs = TrainingEnvs(run, self.clock.steps, self.timings, workers)
            self.envs.attach(self.run, self.policies, self.monitor, self.clock.steps)
            self.limits = Limits(dataclasses.replace(run, num_envs=self.envs.num_envs), self.envs.groups, self.scores)
        network, history = run.network, dataclasses.replace(run._history, choices={})
        if "network" in history.open:
            network = algorithm.default_network.settled()
        changes: dict[str, Any] = {"algorithm": algorithm, "network": network, "num_envs": self.envs.num_envs}
        return first_choices(dataclasses.replace(run, **changes, _history=history), self.policies.groups)

    def choose_from_round(self, batches: Sequence[Batch]) -> None:
        """Settles whatever the rounds so far have shown."""
        run = self.run
        if not run._history.open:
            return
        # Only the default policies can be built afresh, and only while little would be lost.
        can_rebuild = self.policies.is_as_built and self.clock.steps <= _MOST_STEPS_TO_LOSE + 2 * self.round_steps
        closed = [] if can_rebuild else [name for name in ("frames", "layers") if name in run._history.open]
        run = with_choices(run, {}, closed)
        choices = self._probe.after_round(run, batches, self.policies.models[0], self.policies.progress)
        if choices.keys() & {"self_play", "game"}:
            run = with_choices(run, {}, ["game", "layers"])
        if choices or closed:
            say(choices)
            self._adopt(with_choices(run, choices))
            if self.folder:
                self.folder.write_record(self.record)
            self.log.update(self.record)

    def _adopt(self, run: Run) -> None:
        """Makes the parts fit a run with new choices. Another network starts from new weights."""
        old, policies = self.run, self.policies
        starts_again = (type(old.algorithm), old.network) != (type(run.algorithm), run.network)
        acts_anew = starts_again or old.algorithm.rollout_steps != run.algorithm.rollout_steps
        # gamma is an argument of the update, but n_steps decides its shapes.
        learns_anew = acts_anew or old.game != run.game
        learns_anew |= getattr(old.algorithm, "n_steps", 1) != getattr(run.algorithm, "n_steps", 1)
        populations = self._populations(run) if learns_anew else None
        with uninterrupted():
            self.set_run(run)
            if populations:
                (policies.start_again if starts_again else policies.move_to)(populations)
                self.log.expect(self._metric_names())
            elif run.algorithm.gamma != old.algorithm.gamma:
                for population in policies.populations:
                    population.set_gamma(run.algorithm.gamma)
            self.league.note_game(run)
            if acts_anew:
                self.diagnosis = RunDiagnosis(run, policies, self.clock, self.scores, self.monitor, self.score)
                self.envs.start_actors(run)

    def new_evaluator(self, run: Run) -> Evaluator:
        workers = self.envs.workers if self.envs.is_local else 1
        return Evaluator(run, workers, self.envs.reusable, lambda: self.envs.release())

    def score(self, episodes: int, *, best: bool = False, lineup: Lineup | None = None, **rules: Any) -> Evaluation:
        """One of the run's own evaluations."""
        players = self.best_players() if best else self.policies.players()
        with self.timings.measure("evaluating"):
            evaluation = self.evaluator.score(players, episodes, lineup=self.checked(lineup), **rules)
        self.envs.require_open(self.clock.steps)  # They may have made room for it.
        return evaluation

    def checked(self, lineup: Lineup | None) -> Lineup:
        """For an evaluation. By default it is the run's."""
        whole = self.policies.lineup(chosen := self.policies.named(self.run.eval_lineup) if lineup is None else lineup)
        return whole if chosen else {}

    def best_players(self) -> Players:
        """The best of those that learn, and the others as they now are."""
        players, best = self.policies.players(), self.checkpoints.best
        if best is None:
            return players
        return players._replace(
            named=lambda name: best.policies[name] if name in best.policies else self.policies[name],
            deterministic=all(policy.deterministic for policy in best.policies.values()),
        )

    def choices(self) -> dict[str, Choice]:
        choices = dict(self.run._history.choices)
        if not (self.best_players().deterministic or self.policies.is_mixed):
            choices["deterministic"] = Choice(False, "the likeliest actions get stuck, and sampled ones score better")
        return choices

    def write(self, file: Path, is_shared: bool = False) -> None:
        record = for_sharing(self.record) if is_shared else self.record
        more = {"lineage": self.lineage, "counters": vars(self.clock) | vars(self.scores)}
        more["outcomes"] = to_stored(self.checkpoints.outcomes(self.run, best=False))
        state.save(file, record | more | {"has_matchmaker": self.run.matchmaker is not None}, self.policies)

    def close(self) -> None:
        self._closing.close()
