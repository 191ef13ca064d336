"""`Trainer`: what a user can do with a run."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, Self

from canter.collect.fixed_players import as_baseline
from canter.collect.weights import Lineup
from canter.data.group import Agent
from canter.envs.lookup import EnvLike
from canter.errors import UsageError, as_seconds, require_count, suggest, warn, whole
from canter.learn.interface.algorithm import OTHER_NAMES, Algorithm, settings_at
from canter.learn.interface.offline import OfflineAlgorithm
from canter.plan.pilot import Budget
from canter.policy import Policy
from canter.score.evaluation import Evaluation
from canter.score.evaluator import MAX_STEPS
from canter.score.objective import objective_for
from canter.score.tournament import Tournament, play_tournament
from canter.store.checkpoint import PathLike
from canter.store.env_record import MissingEnv
from canter.store.folder import EVALUATION, run_id_in, write_json
from canter.store.policies import as_rule
from canter.store.recall import Origin, StoredRun
from canter.store.run import SETTINGS, Run
from canter.train import checkpoints, loop
from canter.train.assembly import require_extensions
from canter.train.budget import Countdown
from canter.train.build import resolve
from canter.train.call import Call
from canter.train.callbacks import Callback, Callbacks
from canter.train.clock import Span
from canter.train.evaluating import Evaluating
from canter.train.logging import Logging
from canter.train.planning import Planner
from canter.train.policies import PolicyMap
from canter.train.progress import Stop, Summary
from canter.train.resources import Resources
from canter.train.runner import Runner


class Trainer:
    """Trains policies on an env.

    Args:
        env: A name, a callable that makes a Gymnasium, PettingZoo or batched env, or a list of callables, one per env.
            Or a whole `Run`. It may be None for `BC` and `IQL`, where an env only evaluates.
        algorithm: `PPO()`, `DQN()`, `SAC()`, `TD3()`, `BC()`, `IQL()` or one of your own. By default canter chooses.
        settings: Any others of `Run`, such as `network`, `out`, `seed` and `eval_every`.
    """

    def __init__(
        self, env: EnvLike | Run | StoredRun | None, algorithm: Algorithm | None = None, **settings: Any
    ) -> None:
        for name in settings.keys() - SETTINGS.keys():
            raise TypeError(f"Trainer has no setting {name}.{suggest(OTHER_NAMES.get(name, name), SETTINGS)}")
        if algorithm is not None:
            settings["algorithm"] = algorithm
        if isinstance(env, StoredRun):
            run, origin, stored = env
        else:
            run = dataclasses.replace(env, **settings) if isinstance(env, Run) else Run(env=env, **settings)
            origin, stored = Origin(), None
        run, source = resolve(run, stored)
        self._baseline = as_baseline(run.baseline, run.base_policy is not None)
        self._rule = None if run.base_policy is None else as_rule("base_policy", run.base_policy)
        self._resources = Resources(run, origin, stored)
        try:
            self._planner = Planner(run, self._resources)
            self._runner = self._planner.first_runner(source)
            self._require_players_fit(run)
        except BaseException:
            self._resources.close()
            raise

    def _require_players_fit(self, run: Run) -> None:
        """Finds a mistake in what only evaluations use, before any time is spent on training."""
        policies = self._policies
        policies.named(run.eval_lineup)
        if (run.eval_env is not None or run.eval_env_kwargs) and not isinstance(run.eval_env, MissingEnv):
            gone = {agent: None for agent, name in policies.default_lineup.items() if name not in policies}
            self._resources.evaluator.require_fit(policies.players(), gone)
        if isinstance(self._baseline, Policy):
            self._baseline.require_fit(policies.groups[0], "The baseline", "this env")

    @property
    def _policies(self) -> PolicyMap:
        return self._runner.policies

    def train(
        self,
        steps: int | None = None,
        callback: Callback | Sequence[Callback] | None = None,
        *,
        time: str | float | timedelta | None = None,
        updates: int | None = None,
    ) -> Summary:
        """Trains for that many more steps, or that much more time, or until the first of the two is spent.

        After Ctrl-C, SIGTERM or an error, the last good update is saved to `out`, and `train` may be called again.

        Args:
            steps: Env steps over all envs, rounded up to whole rounds.
            callback: `callback(trainer, progress)`, or a list of such. It is called after every round, and stops the
                run by returning False.
            time: Seconds, or text such as `"5m"` or `"1h30m"`. Compiling, evaluating and callbacks count.
            updates: Gradient steps, for `BC` and `IQL`. Their runs take no env steps, and count these as their steps.
        """
        if updates is not None and (steps is not None or not isinstance(self.settings.algorithm, OfflineAlgorithm)):
            raise UsageError("updates is a budget for BC and IQL, in place of steps.")
        steps = updates if steps is None else steps
        if steps is None and time is None:
            raise UsageError('train needs a budget, as in train(100_000) or train(time="5m").')
        if isinstance(steps, str):
            raise UsageError(f"steps must be a number. For a length of time, write train(time={steps!r}).")
        if (steps := whole(steps)) is not None:
            require_count("steps", steps)
        budget = Budget(steps, None if time is None else as_seconds("time", time))
        countdown, timings, clock = Countdown(budget, self.steps), self._runner.all_timings(), self._runner.clock
        self._resources.require_open(self.steps)
        require_extensions(self._runner)
        span = clock.span_for(budget)
        runner = self._planner.final_runner(self._runner, Budget(span.total_steps, span.total_time or budget.seconds))
        self._runner = runner
        self._require_rate_left(span, steps)
        clock.set_span(span)
        if names := ", ".join(self._resources.changes.forgotten):
            self._resources.changes.forget(())
            warn(f"This run had used set_attr or call for {names}, which its checkpoint does not hold. Do that again.")
        listed = [callback] if callable(callback) else callback or ()
        callbacks = Callbacks(self, listed, runner.extension(Logging), runner.timings.measure)
        return loop.train(runner, Call(runner, countdown, timings), [*runner.extensions, callbacks])

    def _require_rate_left(self, span: Span, steps: int | None) -> None:
        runner = self._runner
        if not runner.run.algorithm.learning_rate or settings_at(runner.run.algorithm, 1.0).get("learning_rate") != 0:
            return
        last_start = self.steps + ((steps or 1) - 1) // runner.round_steps * runner.round_steps
        if runner.clock.at(last_start, span).progress == 1:
            name, total = ("total_time", span.total_time) if span.total_time else ("total_steps", span.total_steps)
            more = f"{steps:,} more" if steps else "any more"
            raise UsageError(
                f"The learning rate anneals to zero at {name}={total:,}, and this run is at {self.steps:,} steps, "
                f"so it cannot take {more}. Set a higher {name}, in Trainer or in load."
            )

    def save(self, path: PathLike, *, best: bool = False) -> Path:
        """Writes all that `load` needs, with the best policy, to a `.safetensors` file or a folder. Returns the file.

        Outside the run's own folder, the file may be shared. So it holds no local path, and none of the env's
        arguments that could be secret. Those must be passed to `load` again.

        Args:
            best: Write only the run as it was at its best policy, without the replay buffer.
        """
        return checkpoints.save(self._runner, path, best=best)

    def evaluate(
        self,
        episodes: int | None = None,
        *,
        best: bool = False,
        env: EnvLike | None = None,
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        lineup: Lineup | None = None,
        trace: PathLike | None = None,
    ) -> Evaluation:
        """Plays whole episodes on envs of its own, from the same seeds each time. Only players that learn count.

        Any baseline plays the same seeds. With `out`, how they compare and keep the constraints goes to the report.

        Args:
            episodes: By default 20, or 50 with a baseline or constraints, and then for up to 5 s as many more as settle
                the constraints. For a list of different envs, it is rounded up so that each plays as many.
            best: Play the best policy, and not the present one. It was chosen on other episodes than these.
            env: In place of `eval_env`. It gets no keywords.
            deterministic: Take the likeliest actions, and do not sample. By default as the policy itself does.
            max_steps: An episode that lasts this long is stopped, and counted in `unfinished`.
            lineup: Policies for some agents, in place of their own. None or `"random"` plays at random.
                By default `eval_lineup`. In a league with none, it meets the baseline or random play, from both seats.
            trace: A CSV file to write every step to.
        """
        runner, resources, evaluator = self._runner, self._resources, self._resources.evaluator
        with runner.timings.measure("evaluating"), contextlib.ExitStack() as stack:
            is_own = (env, lineup, deterministic, max_steps) == (None, None, None, MAX_STEPS)
            rules: dict[str, Any] = {"deterministic": deterministic, "max_steps": max_steps, "trace": trace}
            rules |= {"lineup": runner.policies.lineup_to_evaluate(lineup, runner.run.eval_lineup)}
            if env is not None:
                evaluator = resources.new_evaluator(dataclasses.replace(runner.run, eval_env=env, eval_env_kwargs={}))
            if env is not None or resources.is_closed:
                stack.callback(evaluator.close)
            players = runner.best.players(runner.best.chosen if best else None)
            evaluation = objective_for(runner.run).evaluate(
                evaluator, players, episodes, baseline=self._baseline, **rules
            )
        folder = resources.folder
        if (
            is_own
            and folder
            and (verdicts := evaluation.verdicts())
            and run_id_in(folder.path) == resources.origin.run_id
        ):
            steps = self.best_steps if best else self.steps
            write_json(
                folder.path / EVALUATION, {"steps": steps, "episodes": len(evaluation.episodes), "verdicts": verdicts}
            )
        return evaluation

    def tournament(
        self, names: Sequence[str] | None = None, episodes: int = 100, *, deterministic: bool = False
    ) -> Tournament:
        """Plays every pair of players against each other from both seats, in an env with two agents.

        Args:
            names: Of policies and scripts, or `"random"`. By default all the run's.
            episodes: For each pair and seat.
            deterministic: Take the likeliest actions. Two such players would repeat one game in most envs.
        """
        names, seats = list(self._policies) if names is None else names, list(self._policies.default_lineup)
        if isinstance(names, str) or not 2 <= len(set(names)) == len(names):
            raise UsageError(f"A tournament needs a list of two or more different names, not {names!r}.")
        for name in names:
            self._policies.lineup(dict.fromkeys(seats, name))
        return play_tournament(
            names, seats, lambda seated: self.evaluate(episodes, lineup=seated, deterministic=deterministic)
        )

    def log(self, values: Mapping[str, float]) -> None:
        """Adds numbers of your own to the logs: from a callback, to that round's row, and otherwise to the next."""
        self._runner.extension(Logging).add(values)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every training env, or reads an attribute, looking through its wrappers."""
        return self._resources.open_envs(self.steps).call(name, args, kwargs)

    def set_attr(self, name: str, value: Any) -> None:
        """Sets an attribute of every training env, and of any that replaces one. Plain data is stored with the run."""
        self._resources.open_envs(self.steps).set_attr(name, value)

    @property
    def steps(self) -> int:
        """Env steps of the whole run."""
        return self._runner.clock.steps

    @property
    def seconds(self) -> float:
        """Of training, over the whole run."""
        return self._runner.clock.seconds

    @property
    def stopped_by(self) -> Stop | None:
        """`"stop_at"` or `"patience"`, if that ended the run's last round and has not been changed since."""
        return self._runner.extension(Evaluating).stopped_by

    @property
    def settings(self) -> Run:
        """Every setting of the run, with canter's choices filled in. Those are provisional until `train` is called."""
        return self._runner.settings

    @property
    def act_in(self) -> Literal["workers", "caller"]:
        """Where the policy acts."""
        return self._runner.rollouts.place

    @property
    def policy(self) -> Policy:
        """A copy of the one policy that learns, as it now is."""
        return self.policies[self._policies.known(None)]

    @property
    def best_policy(self) -> Policy:
        """A copy of that policy as it was when it scored best."""
        best = self._runner.best
        policy: Any = best.players(best.chosen).named(self._policies.known(None))
        options = {"deterministic": policy.deterministic, "constraints": best.outcomes(best.steps)}
        return Policy.of(
            policy.model, copy.deepcopy(policy.params), policy.needs_mask, base_policy=self._rule, **options
        )

    @property
    def best_steps(self) -> int:
        """The run's step count at its best policy."""
        return self._runner.best.steps

    @property
    def policies(self) -> Mapping[str, Policy]:
        """By name. Each look-up gives a copy of that policy as it now is."""
        return _Policies(lambda: self._runner, self._rule)

    def add_policy(
        self,
        name: str,
        *,
        copy_of: str | Policy | None = None,
        script: Callable[[Any, Any], Any] | None = None,
        frozen: bool = False,
        agent: Agent | None = None,
    ) -> None:
        """Adds a player for a matchmaker or a lineup to choose. By default it is a new policy.

        Args:
            name: What lineups call it.
            copy_of: The name of one of this run's policies, or a `Policy` from another run, which must be frozen.
            script: `script(obs, mask)` gives one action. `mask` is None if the env has none. It never learns.
            frozen: Whether it only plays, and never learns.
            agent: In an env whose agents differ in their spaces, one whose spaces it is for.
        """
        self._policies.add_player(name, copy_of, script, frozen, agent)

    def remove_policy(self, name: str) -> None:
        """Removes a policy or a script. It finishes the episodes that it has open, and learns no more."""
        if name in self._policies.default_lineup.values() and not self._runner.run.matchmaker:
            raise UsageError(f"Policy {name!r} cannot be removed: agents play it, and no matchmaker chooses others.")
        self._policies.remove(name)

    def freeze_policy(self, name: str, frozen: bool = True) -> None:
        """Stops a policy from learning, or with `frozen=False` lets it learn again. It still plays."""
        self._policies.freeze(name, frozen)

    def close(self) -> None:
        """Ends the workers and closes the loggers. Policies can still be read and saved."""
        try:
            self._runner.extension(Logging).close()
        finally:
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self._runner.extension(Logging).end(error)
        self.close()


class _Policies(Mapping[str, Policy]):
    """The players of whichever runner a trainer now has. Those that learn come with their constraints' outcomes."""

    def __init__(self, runner: Callable[[], Runner], base_policy: Any) -> None:
        self._runner, self._base_policy = runner, base_policy

    def __getitem__(self, name: str) -> Any:
        runner = self._runner()
        player = runner.policies[name]
        if name in runner.policies.group_of:
            player = player.with_options(base_policy=self._base_policy)
        learns = name in runner.policies.group_of and not runner.policies.state(name).frozen
        return player.with_options(constraints=runner.best.outcomes(runner.clock.steps)) if learns else player

    def __contains__(self, name: object) -> bool:
        return name in self._runner().policies

    def __iter__(self) -> Iterator[str]:
        return iter(self._runner().policies)

    def __len__(self) -> int:
        return len(self._runner().policies)

    def __repr__(self) -> str:
        return f"Policies({list(self)})"
