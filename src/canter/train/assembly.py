"""Builds a runner from a plan, with canter's own extensions and the user's."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from canter.errors import UsageError
from canter.learn.interface.offline import OfflineAlgorithm
from canter.plan.plan import Plan
from canter.score.objective import objective_for
from canter.store.checkpoint import Checkpoint
from canter.store.run import Run
from canter.store.sections import packed, unpacked
from canter.train.checkpoints import Checkpoints
from canter.train.diagnosis import Diagnosis
from canter.train.evaluating import Evaluating
from canter.train.extension import Extension, Feature
from canter.train.logging import Logging
from canter.train.referee import Referee
from canter.train.resources import Resources
from canter.train.runner import Runner


def _is_offline(run: Run) -> bool:
    return isinstance(run.algorithm, OfflineAlgorithm)


FEATURES: dict[str, Callable[[Run, Mapping[str, Any]], object]] = {
    "constraints:Constraints": lambda run, stored: run.constraints,
    "correction:Correction": lambda run, stored: run.base_policy is not None,
    "imitation:Imitation": lambda run, stored: _imitates(run) or "imitation" in stored,
    "league:League": lambda run, stored: run.self_play and run.game and run.matchmaker is None,
    "novelty:Novelty": lambda run, stored: run.novelty_bonus and not _is_offline(run),
    "offline:Offline": lambda run, stored: _is_offline(run),
}
"""Each class in `canter.extensions`, and whether a run with those stored sections needs it. It is imported on use."""

_RESERVED = {"evaluation", "diagnosis", "checkpoints", "logging", *(path.partition(":")[0] for path in FEATURES)}


def _imitates(run: Run) -> bool:
    return run.demonstrations is not None and not _is_offline(run)


def build_runner(plan: Plan, resources: Resources, source: Checkpoint | Runner | None) -> Runner:
    """`source` is the checkpoint that the run resumes or starts from, or the runner of an earlier plan."""
    runner, run = Runner(plan, resources, source), plan.run
    stored, users = _sections(source, resources), _checked(run.extensions)
    referee = Referee(runner)
    features: list[Feature] = [
        pkgutil.resolve_name(f"canter.extensions.{path}")(runner, referee)
        for path, is_needed in FEATURES.items()
        if is_needed(run, stored)
    ]
    objective = next(filter(None, (feature.objective() for feature in features)), objective_for(run))
    first = [Evaluating(runner, referee, objective), *features, Diagnosis(runner, referee)]
    last = [Checkpoints(runner), Logging(runner, source.extension(Logging) if isinstance(source, Runner) else None)]
    extensions = [*first, *users, *last]
    for extension in [*first, *last]:
        if extension.name in stored and isinstance(source, Checkpoint):
            with source.reading():
                extension.restore(stored[extension.name])
        elif extension.name in stored:
            extension.restore(stored[extension.name])
    for own in users:
        if own.name in stored and isinstance(source, Checkpoint):
            own.restore(stored[own.name])
        packed(own.state(), {}, f"{own.name}.state()")  # State that cannot be stored is refused now.
    names = {extension.name for extension in extensions}
    runner.install(extensions, {name: section for name, section in stored.items() if name not in names})
    return runner


def require_extensions(runner: Runner) -> None:
    """Refuses to train on without the user's extensions, unless `extensions` says which there now are."""
    if runner.run.extensions is None and (missing := sorted(runner.unclaimed.keys() - _RESERVED)):
        raise UsageError(
            f"This run used the extensions {missing}, which are code and are not stored. Pass them to load again, "
            "as extensions=[...]. To train on without them, pass extensions=[]."
        )


def _sections(source: Checkpoint | Runner | None, resources: Resources) -> dict[str, Any]:
    if isinstance(source, Runner):
        own = {one.name: state for one in source.extensions if isinstance(one, Feature) and (state := one.state())}
        return {**source.unclaimed, **own}
    if source is None or not resources.is_resumed:
        return {}
    with source.reading():
        return {name: unpacked(section, source.tensor) for name, section in source.header["extensions"].items()}


def _checked(given: Any) -> list[Extension]:
    extensions = list(given) if isinstance(given, Iterable) else [] if given is None else [given]
    for at, extension in enumerate(extensions):
        if not isinstance(extension, Extension):
            raise UsageError(f"extensions is a list of instances of subclasses of canter.Extension, not {extension!r}.")
        if extension.name in _RESERVED or extension.name in (other.name for other in extensions[:at]):
            raise UsageError(f"There already is an extension called {extension.name!r}. Give this one another name.")
    return extensions
