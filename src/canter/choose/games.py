"""Whether an env of two agents is a zero-sum game, whether it hides anything, and the settings that suit it."""

import math
import pickle
from collections.abc import Iterator, Sequence

import numpy as np

from canter.choose.settings import falling
from canter.data.batch import Batch, Episode
from canter.data.group import TURN
from canter.learn.ppo import PPO
from canter.nets.readers.boards import board_axis
from canter.store.run import Choice, Run

_LEAST_EPISODES, _LEAST_REPEATS, _MOST_MOVES = 16, 8, 4096
_ROUNDING, _BOARD_FILTER, _ROUND = 1e-6, 7, 4096


class GameWatch:
    """Watches the first episodes, which are of about random play."""

    def __init__(self) -> None:
        self._episodes: list[Episode] = []
        self._replies: dict[bytes, dict[bytes, list[bytes]]] = {}  # What the other saw next, by position and move.
        self._moves, self._pays_on_the_way = 0, False

    def after_round(self, run: Run, batches: Sequence[Batch]) -> dict[str, Choice]:
        """Its choices, once it can tell. If it is no game, that is `self_play` alone."""
        self._episodes += [episode for episode in batches[0].episodes if any(episode.returns.values())]
        self._pays_on_the_way |= any(batch.reward[batch.active & ~batch.trajectory.done].any() for batch in batches)
        if self._moves < _MOST_MOVES:
            self._add_replies(batches[0])
        returns = [list(episode.returns.values()) for episode in self._episodes]
        is_zero_sum = all(abs(sum(both)) <= _ROUNDING * sum(map(abs, both)) for both in returns)
        if not is_zero_sum and not run.self_play:
            return {"self_play": Choice(False, "the two agents' returns do not add up to 0")}
        if len(self._episodes) < min(_LEAST_EPISODES, run.num_envs or 1):
            return {}
        reason = "one player's gain is the other's loss, so it plays a league against itself and its past selves"
        choices = {} if run.self_play else {"self_play": Choice(True, reason)}
        if is_open := is_zero_sum and self._hides_nothing():
            choices["game"] = Choice("open", "players take turns, and see each move")
        else:
            choices["game"] = Choice("hidden", "players may not see every move, so the policy stays mixed")
        # Memory and costs follow one player's own moves, and an algorithm of the user's may read a rollout so too.
        is_plain = type(run.algorithm) is PPO and not run.constraints and not (run.network and run.network.memory)
        if is_open and is_plain and not self._pays_on_the_way:
            choices["negamax"] = Choice(True, "only the outcome pays, so one player's value is the other's, negated")
        has_board = any(board_axis(leaf) is not None for leaf in batches[0].group.obs.dense)
        chosen = {*run._history.choices, *run._history.open}
        if isinstance(run.algorithm, PPO) and all(batch.group.has_choices for batch in batches):
            choices |= {name: one for name, one in _of_ppo(run, is_open, has_board).items() if name in chosen}
        return choices | (dict(_of_layers(has_board)) if "layers" in chosen and is_open else {})

    def _add_replies(self, batch: Batch) -> None:
        trajectory, group = batch.trajectory, batch.group
        if TURN not in trajectory.outputs:
            return
        step, column = batch.active.nonzero()
        order = np.lexsort([turn := trajectory.outputs[TURN][step, column], column // 2])[:_MOST_MOVES]
        step, column, self._moves = step[order], column[order], self._moves + len(order)
        seen = [
            pickle.dumps([trajectory.inputs[leaf.name][at] for leaf in group.obs.leaves])
            for at in zip(step, column, strict=True)
        ]
        for at in ((np.diff(turn[order]) == 1) & (column[1:] == column[:-1] ^ 1)).nonzero()[0].tolist():
            move = b"".join(
                trajectory.outputs[leaf.name][step[at], column[at]].tobytes() for leaf in group.action.leaves
            )
            self._replies.setdefault(seen[at], {}).setdefault(move, []).append(seen[at + 1])
        if (np.diff(turn[order]) == 0)[column[1:] == column[:-1] ^ 1].any():  # They move at once.
            self._replies, self._moves = {}, _MOST_MOVES

    def _hides_nothing(self) -> bool:
        """Whether a position and a move settle what the other player sees, and that tells the move.

        A die or a hidden card makes the same move lead to several sights. A hidden move makes several lead to one.
        """
        sights = [seen for moves in self._replies.values() for seen in moves.values()]
        is_settled = all(len(set(seen)) == 1 for seen in sights)
        tells = all(len({seen[0] for seen in moves.values()}) == len(moves) for moves in self._replies.values())
        return is_settled and tells and sum(len(seen) - 1 for seen in sights) >= _LEAST_REPEATS


def _of_ppo(run: Run, is_open: bool, has_board: bool) -> dict[str, Choice]:
    envs, noisy = run.num_envs or 1, "a game's outcome is noisy"
    steps = math.ceil(_ROUND / envs)
    if run.total_time:  # The round has been fitted to the budget, with some room to spare.
        steps = min(steps, 2 * run.algorithm.rollout_steps)
    choices = {
        "rollout_steps": Choice(steps, f"{noisy}, and a round then has {steps * envs:,} moves"),
        "gamma": Choice(0.99, "a game is decided at its end"),
    }
    if not is_open:
        circles = "a policy that moves far in one round circles the equilibrium"
        entropy = [(0, 0.6), (0.25, 0.2), (0.6, 0.07), (1, 0.04)]
        return choices | {
            "epochs": Choice(2, circles),
            "minibatch_size": Choice(1024, circles),
            "learning_rate": Choice([(0, 5e-4), (0.2, 5e-5), (0.5, 1e-5), (1, 1e-6), (1, 1e-5)], circles),
            "entropy_coef": Choice(entropy, "it draws the two players towards the equilibrium"),
        }
    tries = "self-play sees only the positions that it tries"
    choices["minibatch_size"] = Choice(256, noisy)
    choices["gae_lambda"] = Choice(0.5, "the value of a position says more of a move than the rest of the game does")
    if not has_board:
        return choices | {"entropy_coef": Choice([(0, 0.4), (1, 0.15)], tries)}
    return choices | {
        "epochs": Choice(2, "a board's network costs more than new games do"),
        "learning_rate": falling(2.5e-3),
        "entropy_coef": Choice([(0, 0.25), (1, 0.07)], tries),
    }


def _of_layers(has_board: bool) -> Iterator[tuple[str, Choice]]:
    if has_board:
        yield "board_filter", Choice(_BOARD_FILTER, "a pattern means the same anywhere on a board")
    yield "hidden", Choice((128,) if has_board else (128, 128), "a game has many positions to tell apart")
    yield "activation", Choice("relu", "a game has many positions to tell apart")
