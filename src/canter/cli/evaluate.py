"""`canter eval`. It needs no JAX."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from canter.cli import video
from canter.cli.config import parse_lineup, parse_pairs
from canter.cli.flags import POSITIONAL, parse, typed
from canter.data.group import RANDOM_POLICY
from canter.envs.lookup import EnvLike, factories
from canter.errors import UsageError, require_count
from canter.machine import usable_cores
from canter.nets.model import Model
from canter.nets.policy import Policy
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import recall_env
from canter.store.policies import choose_policy, outsider_names, read_model, read_outsider, read_policy
from canter.train.evaluation import MAX_STEPS, Evaluation, Evaluator
from canter.train.settings import Settings

_MOST_POLICIES_SHOWN = 10


@dataclass(frozen=True, kw_only=True)
class Command:
    """Evaluate a stored run."""

    run: str = field(metadata=POSITIONAL)
    """A run's folder, or a checkpoint file such as its best.safetensors."""
    env: str | None = None
    """The env. Needed unless the run's was a registered id."""
    env_kwargs: tuple[str, ...] = ()
    """Arguments for the env, over the stored ones: KEY=VALUE pairs, or one JSON object."""
    episodes: int = 20
    """How many to play."""
    max_steps: int = MAX_STEPS
    """An episode that lasts this long is stopped, and counted as unfinished."""
    deterministic: bool = True
    """Take the likeliest action, and do not sample."""
    lineup: tuple[str, ...] = ()
    """AGENT=POLICY pairs, for agents that should not play their own. The policy can be "random"."""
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
    require_count("episodes", command.episodes)
    if command.video:
        video.require_writable(command.video)
    env_kwargs = parse_pairs(command.env_kwargs)
    workers = min(usable_cores(), command.episodes) if command.workers is None else command.workers
    if command.video:
        stored = _read(command, env_kwargs)
        video.require_filmable(stored.env, stored.kwargs, stored.settings.atari)
    result = report(_play(command, env_kwargs, command.episodes, workers))
    if command.trace:
        print(f"Wrote {command.trace}")
    if command.video:
        film(command, env_kwargs, command.video)
    return 0, result


def report(evaluation: Evaluation) -> dict[str, Any]:
    """Prints an evaluation, and gives it as JSON."""
    returns, by_policy = evaluation.returns, evaluation.by_policy
    spread = f" (standard deviation {statistics.stdev(returns):.3g})" if len(returns) > 1 else ""
    unfinished = f", {evaluation.unfinished} of them stopped unfinished" if evaluation.unfinished else ""
    print(f"Mean return {evaluation.mean:.5g}{spread} over {counted_episodes(len(returns))}{unfinished}")
    for key in evaluation.info:
        if not math.isnan(mean := evaluation.score(key)):
            print(f"Mean {key} {mean:.5g}")
    ranked = sorted(by_policy.items(), key=lambda item: -item[1]) if len(by_policy) > 1 else []
    for name, mean in ranked[:_MOST_POLICIES_SHOWN]:
        print(f"  {name}: {mean:.5g}")
    if len(ranked) > _MOST_POLICIES_SHOWN:
        print(f"  and {len(ranked) - _MOST_POLICIES_SHOWN:,} more, down to {ranked[-1][1]:.5g}")
    agents = list(evaluation.episodes[0].returns)
    if len(agents) > 1 and len(by_policy) == 1 and not any(returns):
        pair = typed(f"{agents[-1]}={RANDOM_POLICY}")
        print(f"Where one agent's gain is another's loss, self-play returns 0. Try canter eval with --lineup {pair}")
    result = {"mean": evaluation.mean, "returns": returns, "by_policy": by_policy, "unfinished": evaluation.unfinished}
    info = {
        key: [own if isinstance(own, float) else str(own) for own in values] for key, values in evaluation.info.items()
    }
    return result | ({"info": info} if info else {})


def counted_episodes(count: int) -> str:
    return f"{count:,} episode{'s' * (count != 1)}"


def film(command: Command, env_kwargs: Mapping[str, Any] | None, path: str) -> None:
    with video.Camera(path) as camera:
        _play(command, {**(env_kwargs or {}), **video.RENDERING}, 1, 0, camera.shoot)
    print(f"Wrote {path}")


class _Stored(NamedTuple):
    """All that playing needs of a checkpoint. On Windows, one that stayed open could not be replaced by its run."""

    env: EnvLike
    kwargs: dict[str, Any]
    settings: Settings
    names: dict[str, str]
    models: list[Model]
    policies: dict[str, Policy]
    outsiders: list[str]


def _read(command: Command, env_kwargs: Mapping[str, Any]) -> _Stored:
    with (checkpoint := Checkpoint(command.run)).reading():
        header, stored = checkpoint.header, checkpoint.header["settings"]
        env, kwargs = recall_env(header["env"], command.env, env_kwargs)
        seed = stored["seed"] if command.seed is None else command.seed
        keys = stored.get("info_keys", ()) if command.info_keys is None else command.info_keys
        settings = Settings(seed=seed, info_keys=keys, masks=stored["masks"], atari=stored["atari"])
        names = {str(a): name for g in header["groups"] for a, name in zip(g["agents"], g["table"], strict=True)}
        names |= parse_lineup(command.lineup)
        models = [read_model(checkpoint, group, None) for group in range(len(header["groups"]))]
        policies = _policies(checkpoint, models, set(names.values()) - {RANDOM_POLICY})
        return _Stored(env, kwargs, settings, names, models, policies, outsider_names(checkpoint))


def _play(
    command: Command,
    env_kwargs: Mapping[str, Any],
    episodes: int,
    workers: int,
    watch: Callable[[Any], None] | None = None,
) -> Evaluation:
    env, kwargs, settings, names, models, policies, outsiders = _read(command, env_kwargs)
    evaluator = Evaluator(factories(env, 1, kwargs, atari=settings.atari), settings, workers)
    try:
        agents = {str(agent): agent for agent in evaluator.agents}
        if odd := agents.keys() ^ names.keys():
            raise UsageError(f"The run and the env differ in their agents: {', '.join(sorted(odd))}.")
        lineup = {agents[agent]: None if name == RANDOM_POLICY else name for agent, name in names.items()}
        rules = command.deterministic, command.max_steps, watch, None if watch else command.trace
        evaluation = evaluator.run(models, policies, lineup, episodes, *rules, outsiders)
        evaluator.key_watch.warn()
        return evaluation
    finally:
        evaluator.pool.close()


def _policies(checkpoint: Checkpoint, models: list[Model], names: set[str]) -> dict[str, Policy]:
    entries, outsiders = checkpoint.header["policies"], names.intersection(outsider_names(checkpoint))
    numbers = {entry["name"]: number for number, entry in enumerate(entries)}
    for name in names - outsiders - numbers.keys():
        choose_policy(name, list(numbers), ())
    own = {
        name: read_policy(checkpoint, numbers[name], models[entries[numbers[name]]["group"]])
        for name in names - outsiders
    }
    return own | {name: read_outsider(checkpoint, name) for name in outsiders}
