"""`canter eval`. It needs no JAX."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from canter.cli import video
from canter.cli.flags import POSITIONAL, parse, typed
from canter.collect.fixed_players import as_baseline
from canter.data.group import RANDOM_POLICY
from canter.errors import UsageError, require_count
from canter.machine import usable_cores
from canter.score.evaluation import Evaluation, is_far_below
from canter.score.evaluator import MAX_STEPS, Evaluator
from canter.score.objective import objective_for
from canter.score.players import Players
from canter.store.checkpoint import BEST, Checkpoint
from canter.store.env_record import describe_env, same_source
from canter.store.folder import info_title
from canter.store.policies import checkpoint_with, has_base_policy
from canter.store.recall import recall_run
from canter.store.run import Run

_MOST_POLICIES_SHOWN, _MOST_WORKERS = 10, 20


@dataclass(frozen=True, kw_only=True)
class Command:
    """Evaluate a stored run, as its own evaluations do: on its held-out env and with its lineup, if it has them."""

    run: str | None = field(default=None, metadata=POSITIONAL)
    """A run's folder, which means its best policy, or a checkpoint file. Without it, --baseline plays --env alone."""
    latest: bool = False
    """From a folder, take the last weights and not the best."""
    env: str | None = None
    """The env that the run was trained on, unless that was a registered id. Or any other to play."""
    eval_env: str | None = None
    """The run's eval_env, if it had one that was not a registered id."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the env that is played, over the stored ones: KEY=VALUE pairs, or one JSON object."""
    held_out: bool = True
    """Use the run's eval_env and eval_env_kwargs. Otherwise play the env that it was trained on."""
    baseline: str | None = None
    """A rule as file.py:name, or another run, to play the same episodes and be compared with."""
    base_policy: str | None = None
    """The rule that the run corrects, if it has one. It is the default baseline."""
    constraints: tuple[str, ...] | None = None
    """Limits to check, such as "fill_rate >= 0.97". By default the run's own."""
    episodes: int | None = None
    """How many to play. By default 20, or 50 with a baseline or constraints, and more to settle a constraint."""
    max_steps: int = MAX_STEPS
    """An episode that lasts this long is stopped, and counted as unfinished."""
    deterministic: bool | None = None
    """Take the likeliest action, and do not sample. By default it does, unless the run found sampling better."""
    lineup: Mapping[str, str] = field(default_factory=dict)
    """AGENT=POLICY pairs, in place of the run's eval_lineup. The policy can be "random"."""
    seed: int | None = None
    """Decides the episodes. By default the run's own."""
    workers: int | None = None
    """Worker processes. By default one per usable core."""
    info_keys: tuple[str, ...] | None = None
    """Keys of the env's info to report. By default the run's own."""
    trace: str | None = None
    """Write every step to this .csv file: the observation, the action, the reward and the info keys."""
    video: str | None = None
    """Film the first episode into this .mp4 or .gif file."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    command = parse(Command, argv, "eval")
    if command.episodes is not None:
        require_count("episodes", command.episodes)
    baseline = as_baseline(command.baseline, command.base_policy is not None)
    stored, players, training = _alone(command) if command.run is None else _stored(command, command.run)
    if command.video:
        video.require_filmable(command.video, stored)
    workers = min(usable_cores(), command.episodes or _MOST_WORKERS) if command.workers is None else command.workers
    rules: dict[str, Any] = {"deterministic": command.deterministic, "max_steps": command.max_steps}
    with contextlib.closing(Evaluator(stored, workers)) as evaluator:
        if players is None:
            assert baseline is not None
            players, baseline = evaluator.alone(baseline), None
        is_likeliest = players.deterministic if command.deterministic is None else command.deterministic
        play = partial(objective_for(stored).evaluate, evaluator, players, command.episodes, **rules)
        result = report(evaluation := play(trace=command.trace, baseline=baseline))
        evaluator.key_watch.warn()
        explain_gap(stored, evaluation, training, play if is_likeliest else None)
    if command.trace:
        print(f"Wrote {command.trace}")
    if command.video:
        video.film(command.video, stored, players, baseline=baseline, **rules)
    return 0, result


def _stored(command: Command, path: str) -> tuple[Run, Players | None, list[float]]:
    """The run with its present settings, whichever weights play, and their last returns of training.

    It leaves no checkpoint open. On Windows, that could not be replaced by its run.
    """
    stored = _to_play(command, Checkpoint(path))
    checkpoint = checkpoint_with(path, stored.eval_lineup.values(), command.latest)
    introduce(checkpoint, "best" if checkpoint.path.name == BEST else "stored")
    return stored, Players.stored(checkpoint, stored.eval_lineup), training_returns(checkpoint)


def _alone(command: Command) -> tuple[Run, Players | None, list[float]]:
    if command.base_policy or not (command.baseline and command.env):
        raise UsageError("Name a run, as in: canter eval runs/a. Or score a rule, with --env and --baseline.")
    settings: dict[str, Any] = {
        "info_keys": command.info_keys or (),
        "constraints": command.constraints,
        "seed": command.seed or 0,
    }
    return Run(env=command.env, env_kwargs=command.env_kwargs, eval_lineup=command.lineup, **settings), None, []


def _to_play(command: Command, checkpoint: Checkpoint) -> Run:
    """The stored run, with the env and the lineup that the flags choose as those of its evaluations."""
    header = checkpoint.header
    env, eval_env, held_out = command.env, command.eval_env, command.held_out
    with checkpoint.reading():
        if env and not eval_env and not same_source(header["env"], named := describe_env(env, {})):
            if header["eval_env"] and same_source(header["eval_env"], named):
                env, eval_env = None, env
            elif header["eval_env"] or header["env"]["short_name"] != named["short_name"]:
                held_out = False  # It is another env, to be played as it is.
    given: dict[str, Any] = {"env": env, "eval_env": eval_env, "seed": command.seed, "info_keys": command.info_keys}
    given |= {"eval_lineup": command.lineup or None, "constraints": command.constraints}
    given |= {"base_policy": command.base_policy}
    given = {name: value for name, value in given.items() if value is not None}
    if not (held_out and (header["eval_env"] or eval_env)):
        given["env_kwargs"] = command.env_kwargs
    stored = recall_run(checkpoint, **given)
    return dataclasses.replace(
        stored,
        eval_env=stored.eval_env if held_out else None,
        eval_env_kwargs={**(stored.eval_env_kwargs if held_out else {}), **command.env_kwargs},
    )


def introduce(checkpoint: Checkpoint, which: str) -> None:
    """Says which weights are about to be used."""
    with checkpoint.reading():
        header, rating = checkpoint.header, checkpoint.header["extensions"].get("league", {}).get("rating")
        cause = "a fixed choice could be exploited" if header["settings"]["self_play"] else "the likeliest get stuck"
        rated = "" if rating is None else f" It is rated {rating:,.0f}, where random play is 0."
        samples = "" if header["deterministic"] else f" It samples its actions: {cause}."
        is_rule = has_base_policy(checkpoint) and not (checkpoint.steps or header["start_from"])
        is_trimmed = header["settings"].get("base_gain") or header["settings"].get("base_offset")
        rule = "base_policy with base_gain and base_offset" if is_trimmed else "base_policy itself"
        what = f"{rule}, with no correction" if is_rule else f"that of step {checkpoint.steps:,}"
        print(f"The {which} policy is {what}.{rated}{samples}")


def training_returns(checkpoint: Checkpoint) -> list[float]:
    with checkpoint.reading():
        return [float(value) for value, _ in checkpoint.header["counters"]["recent"]]


def report(evaluation: Evaluation) -> dict[str, Any]:
    """Prints an evaluation, and gives it as JSON."""
    returns, by_policy = evaluation.returns, evaluation.by_policy
    spread = f" (standard deviation {statistics.stdev(returns):.3g})" if len(returns) > 1 else ""
    unfinished = f", {evaluation.unfinished} of them stopped unfinished" if evaluation.unfinished else ""
    print(f"Mean return {evaluation.mean:.5g}{spread} over {counted_episodes(len(returns))}{unfinished}")
    for key in evaluation.info_keys:
        if not math.isnan(mean := evaluation.score(key)):
            print(f"Mean {info_title(key)} {mean:.5g}")
    for subject, verdict in evaluation.verdicts().items():
        print(f"{subject}: {verdict}")
    ranked = sorted(by_policy.items(), key=lambda item: -item[1]) if len(by_policy) > 1 else []
    for name, mean in ranked[:_MOST_POLICIES_SHOWN]:
        print(f"  {name}: {mean:.5g}")
    if len(ranked) > _MOST_POLICIES_SHOWN:
        print(f"  and {len(ranked) - _MOST_POLICIES_SHOWN:,} more, down to {ranked[-1][1]:.5g}")
    agents = list(evaluation.episodes[0].returns)
    if len(by_policy) == 2 and len(agents) == 2 and len(evaluation.opponents) + (RANDOM_POLICY in by_policy) == 1:
        wins, losses = (sum(sign * value > 0 for value in returns) for sign in (1, -1))
        if not any(sum(episode.returns.values()) for episode in evaluation.episodes):
            print(f"It won {wins}, drew {len(returns) - wins - losses} and lost {losses}")
    if len(agents) > 1 and len(by_policy) == 1 and not any(returns):
        pair = typed(f"{agents[-1]}={RANDOM_POLICY}")
        print(f"Where one agent's gain is another's loss, self-play returns 0. Try canter eval with --lineup {pair}")
    result = {"mean": evaluation.mean, "returns": returns, "by_policy": by_policy, "unfinished": evaluation.unfinished}
    info = {
        key: [one if isinstance(one, float) else str(one) for one in values] for key, values in evaluation.info.items()
    }
    if evaluation.constraints:
        result["constraints"] = {text: outcome._asdict() for text, outcome in evaluation.constraints.items()}
    if evaluation.baseline and (difference := evaluation.versus_baseline):
        result["versus_baseline"] = difference._asdict() | {
            "verdict": difference.verdict,
            "baseline": evaluation.baseline.mean,
            "baseline_info": {key: evaluation.baseline.score(key) for key in evaluation.info_keys},
            "baseline_constraints": {text: one._asdict() for text, one in evaluation.baseline.constraints.items()},
        }
    return result | ({"info": info} if info else {})


def explain_gap(
    run: Run, scored: Evaluation, training: Sequence[float], play: Callable[..., Evaluation] | None
) -> None:
    """Says why a score is far below the last returns of training. If it took the likeliest actions, `play` gives it."""
    if run.self_play or not is_far_below(scored.returns, training):
        return
    sampled = play(deterministic=False) if play else None
    if sampled and is_far_below(scored.returns, sampled.returns):
        cause = (
            f"It took the likeliest actions, and sampling them as training does returns {sampled.mean:.5g}. "
            "Use canter eval --no-deterministic, and act with deterministic=False."
        )
    elif scored.unfinished:
        cause = "Some of its episodes were stopped before their end."
    elif run.eval_env is not None or run.eval_env_kwargs or run.eval_lineup:
        cause = "It is on another env or lineup than training was, where any policy may earn less."
    else:
        cause = f"Sampling the actions, as training does, returns {sampled.mean:.5g}." if sampled else ""
    print(f"That is far below the {statistics.fmean(training):.5g} of training's last episodes. {cause}".rstrip())


def counted_episodes(count: int) -> str:
    return "1 episode" if count == 1 else f"{count:,} episodes"
