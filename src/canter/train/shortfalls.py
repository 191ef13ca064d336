"""At the end of a run, measures what its best policy still leaves to be desired."""

import statistics
from collections.abc import Iterator

from canter.collect.fixed_players import Script
from canter.diagnose import control_checks
from canter.diagnose.findings import Finding
from canter.plan.constants import Constant
from canter.score.evaluation import Evaluation
from canter.score.verdicts import Difference
from canter.train.referee import Referee
from canter.train.runner import Runner

_MOST_EPISODES = 10


def shortfalls(runner: Runner, referee: Referee) -> Iterator[Finding]:
    run, probed, best = runner.run, runner.plan.probed, runner.best.chosen
    if (effects := probed.effects) and run.base_policy is None:  # A small correction is bound to explain little.
        yield from control_checks.actions_explain_little(effects.luck, effects.share_of_return, bool(run.pair_episodes))
    if not (best and best.score):
        return
    evaluation = best.score.evaluation
    if evaluation.movement and all(policy.deterministic for policy in best.policies.values()):
        yield from control_checks.chatter(runner.resources.groups[0].action.space, *evaluation.movement)
    if probed.constant and not (run.best_by or run.constraints) and _may_be_below(evaluation, probed.constant):
        yield from _against_constant(runner, referee, evaluation, probed.constant)


def _may_be_below(evaluation: Evaluation, constant: Constant) -> bool:
    """A policy whose every episode beats the constant's trial is spared the comparison."""
    rewards, length = constant.course.rewards, statistics.fmean(episode.length for episode in evaluation.episodes)
    return bool((rewards.sum() if constant.course.has_ended else rewards.mean() * length) >= min(evaluation.returns))


def _against_constant(
    runner: Runner, referee: Referee, evaluation: Evaluation, constant: Constant
) -> Iterator[Finding]:
    """The constant plays the first of the episodes that the best policy has played."""
    action, ours = constant.action[()], evaluation.returns[:_MOST_EPISODES]
    players = runner.policies.players().replaced_by(Script("constant", lambda obs, mask: action))
    if played := referee.play(players, len(ours), max_steps=runner.history.longest_to_play):
        theirs, is_paired = played.returns[: len(ours)], runner.plan.probed.seeds_decide
        verdict = Difference.between(ours, theirs, "return", minimize=False, is_paired=is_paired).verdict
        # Where nothing is random there is no interval, and one episode settles it.
        if verdict == "worse" or (len(set(ours)) == len(set(theirs)) == 1 < len(ours) and ours[0] < theirs[0]):
            yield control_checks.below_constant(constant.action, ours, theirs)
