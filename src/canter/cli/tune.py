"""`canter tune`."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from canter.cli.display import Display
from canter.cli.flags import typed
from canter.cli.train_flags import SharedFlags, among, folder_name, given_algorithm, given_settings, run_settings
from canter.errors import UsageError
from canter.nets.network import Network
from canter.study.space import default_space
from canter.study.tuning import described, tune


@dataclass(frozen=True, kw_only=True)
class Command(SharedFlags):
    """Search for good settings. Those given as flags are fixed. Run it again to carry on, or to share the work."""

    trials: int = 30
    """How many settings to try, over all processes."""
    steps: int = 100_000
    """Env steps in each trial."""
    out: str | None = None
    """The study's folder. By default one named after the env, under studies/."""
    space: str | None = None
    """A TOML file of the settings to search. By default those that matter most to the algorithm."""
    finalists: int = 3
    """How many of the best trials are run again on fresh seeds."""
    final_seeds: int = 3
    """How many such seeds."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    given = given_settings(argv, Command, "tune")
    command = Command(**among(given, Command))
    if not given.get("env"):
        raise UsageError("Name an env, as in: canter tune CartPole-v1 --trials 20")
    algorithm = given_algorithm(command.algo, given)
    out = command.out or f"studies/{folder_name(given['env'])}-{folder_name(command.algo)}"
    print(f"Tuning in {out}", flush=True)
    with Display():
        tuning = tune(
            algorithm=algorithm,
            trials=command.trials,
            steps=command.steps,
            space=command.space or default_space(algorithm, given),
            finalists=command.finalists,
            final_seeds=command.final_seeds,
            network=dataclasses.replace(algorithm.default_network, **among(given, Network)),
            **run_settings({**given, "out": out}),
        )
    untuned = f", against {tuning.untuned_score:.5g} untuned" if command.final_seeds and tuning.settings else ""
    print(f"Best: {tuning.score:.5g}{untuned}, with {described(tuning.settings) or 'the untuned settings'}")
    if missed := tuning.finalists[0].missed:
        print(f"Even those were not shown to keep the constraints on {missed} of {command.final_seeds} fresh seeds.")
    words = ["canter", "train", "--config", str(tuning.config)]
    if ":" in command.algo:
        words += ["--algo", command.algo]
    print(f"To train with them: {typed(*words)}")
    scores = {"score": tuning.score, "untuned_score": tuning.untuned_score}
    return 0, {"out": out, "config": str(tuning.config), "settings": tuning.settings, **scores}
