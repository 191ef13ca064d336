"""Self-play with nothing set, scored from both seats against players that it has never met."""

import statistics
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import canter
from benchmarks import rivals
from benchmarks.harness import Workload, seed


def toy_games():
    """The games with known equilibria are the tests'."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import toy_games

    return toy_games


def share(trainer, rival, games, outcome=1):
    """Of games that the best policy wins or, with an outcome of -1, loses. A rival of None plays at random."""
    if rival:
        trainer.add_policy("rival", script=rival)
    seats = trainer._policies.default_lineup
    played = [trainer.evaluate(games // 2, best=True, lineup={seat: rival and "rival"}) for seat in seats]
    if rival:
        trainer.remove_policy("rival")
    return statistics.fmean(value == outcome for one in played for value in one.returns)


def noughts():
    with canter.Trainer("classic/tictactoe-v3", seed=seed()) as trainer:
        steps = trainer.train(time="1m").steps
        return {"value": 1000 * share(trainer, rivals.perfect_noughts, 1000, -1), "steps": steps}


def connect_four():
    with canter.Trainer("classic/connect_four-v3", seed=seed()) as trainer:
        steps = trainer.train(time="10m").steps
        others = {
            "against random play": None,
            "against 2 plies": partial(rivals.search, 2),
            "value": partial(rivals.search, 4),
        }
        return {name: 100 * share(trainer, rival, 500) for name, rival in others.items()} | {"steps": steps}


def rock():
    with canter.Trainer(toy_games().RockPaysDouble, seed=seed()) as trainer:
        steps = trainer.train(time="1m").steps
        return {"value": np.abs(rivals.chances(trainer.best_policy, 0) - [0.25, 0.5, 0.25]).max(), "steps": steps}


def kuhn():
    with canter.Trainer(toy_games().Kuhn, seed=seed()) as trainer:
        steps, policy = trainer.train(time="2m").steps, trainer.best_policy
        return {
            "value": toy_games().exploitability([rivals.chances(policy, sight)[1] for sight in range(12)]),
            "steps": steps,
        }


def long_league():
    """The last tenth of 100 ratings against the second, which is when the pool is full."""
    rounds = []
    note = lambda _, progress: rounds.append((progress.seconds, psutil.Process().memory_info().rss))  # noqa: E731
    with canter.Trainer(toy_games().Kuhn, seed=seed(), eval_every=40_000, eval_episodes=40) as trainer:
        trainer.train(4_000_000, note)
    _, early, *_, late = np.array_split(np.array(rounds), 10)
    seconds = [np.median(np.diff(part[:, 0])) for part in (early, late)]
    return {"value": seconds[1] / seconds[0], "× memory": late[-1, 1] / early[-1, 1]}


WORKLOADS = {
    "game-noughts": Workload("losses in 1,000", {"canter": noughts}, seeds=3),
    "game-connect-four": Workload("% won against 4 plies", {"canter": connect_four}, seeds=3),
    "game-rock": Workload("from the equilibrium", {"canter": rock}, seeds=3),
    "game-kuhn": Workload("exploitability", {"canter": kuhn}, seeds=3),
    "long-league": Workload("× time per round", {"canter": long_league}, rounds=1),
}
