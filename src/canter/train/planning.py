"""Decides when a trainer's pilot runs and its plan is made. The plan is final from the first call of `train`."""

import dataclasses
import logging

from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.plan.pilot import Budget, EnvFacts, Questions
from canter.plan.plan import Plan, make_plan, unset_in, without
from canter.store.checkpoint import Checkpoint
from canter.store.run import STARTS, Run
from canter.train.assembly import build_runner
from canter.train.checkpoints import Checkpoints
from canter.train.resources import Resources
from canter.train.runner import Runner

log = logging.getLogger("canter")


class Planner:
    """Builds a trainer's runner. Its plan is provisional until `train` is called, since no env steps before that."""

    def __init__(self, run: Run, resources: Resources) -> None:
        self._run, self._resources, self._is_done = run, resources, False
        origin = resources.origin
        self._given = without(run, origin.unset) if resources.is_resumed or run.start_from else run
        self._kept = {name: choice for name, choice in origin.choices.items() if name not in origin.unset}
        self._measured: EnvFacts | None = None

    def first_runner(self, checkpoint: Checkpoint | None) -> Runner:
        run, origin = self._run, self._resources.origin
        budget = Budget(run.total_steps, run.total_time)
        if self._resources.is_resumed:  # Its stored weights must fit, so nothing is chosen again yet.
            plan = make_plan(without(run, ()), self._facts(run), budget)
            plan = Plan(plan.run, {**origin.choices, **plan.choices}, origin.unset)
        else:
            plan = make_plan(self._given, self._facts(self._given), budget)
            plan = dataclasses.replace(plan, unset=unset_in(self._given, plan))
        return self._built(plan, checkpoint)

    def final_runner(self, runner: Runner, budget: Budget) -> Runner:
        """For a trainer's first call of `train`. It is the same runner if the plan has not changed."""
        if self._is_done:
            return runner
        given = self._given
        if runner.clock.rounds or not runner.policies.are_default:  # There are weights that must not be lost.
            network = without(runner.run, ()).network
            algorithm = given.algorithm or type(runner.run.algorithm)()
            starts = {name: getattr(runner.run, name) for name in (*STARTS, "common_mode")}
            given = dataclasses.replace(given, network=network, algorithm=algorithm, **starts)
        try:
            plan = self._decided(given, budget, runner.clock.steps)
        except BaseException:  # As after an error in training, the folder can be resumed.
            with runner.holding_folder():
                runner.extension(Checkpoints).begin()
            raise
        if plan.choices != runner.plan.choices or runner.plan.unset:
            runner = self._built(plan, runner)
        self._is_done, self._measured = True, None
        for name, choice in plan.choices.items():
            if not (runner.clock.rounds and name in self._kept):
                log.info("Chose %s=%s.", name, choice)
        if self._resources.envs:
            size = max(model.multiplications for model in runner.policies.models)
            message = "Acting in the %s: an action takes about %s multiplications. act_in overrides this."
            log.info(message, runner.rollouts.place, f"{size:,}")
        return runner

    def _facts(self, run: Run) -> EnvFacts:
        envs = self._resources.envs
        facts = envs.facts(run) if envs else EnvFacts(groups=self._resources.groups, fixed_num_envs=1, parallel=1)
        return dataclasses.replace(self._measured, fixed_num_envs=facts.fixed_num_envs) if self._measured else facts

    def _decided(self, run: Run, budget: Budget, steps: int) -> Plan:
        envs = self._resources.envs
        if envs and not self._measured and any(Questions.of(run, self._facts(run), budget)):
            with self._resources.timings.measure("pilot"):
                self._measured = envs.measured(run, budget, steps)
        plan = make_plan(run, self._facts(run), budget)
        if envs:
            envs.resize(plan.run.num_envs or 1, steps)
        return dataclasses.replace(plan, choices=self._kept | dict(plan.choices))

    def _built(self, plan: Plan, source: Checkpoint | Runner | None) -> Runner:
        runner, run = build_runner(plan, self._resources, source), plan.run
        steps = self._measured and self._measured.steps
        # The pilot's steps lack reward terms, goals to relabel and any limit on the actions that a pointer would set.
        is_plain = isinstance(run.algorithm, OffPolicyAlgorithm) and not (run.algorithm.her or run.network.pointer)  # type: ignore[union-attr]
        has_guide = run.demonstrations is not None or run.base_policy is not None
        is_new = not (run.start_from or has_guide or runner.terms("reward_terms"))
        if steps and is_plain and is_new and run.algorithm.warmup_steps:
            runner.policies.warm_up_on(steps)
        return runner
