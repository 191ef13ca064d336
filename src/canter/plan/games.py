"""Whether an env of two agents is a competitive game, and whether it is one of perfect information."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from canter.data.batch import Episode
from canter.data.choice import Choice
from canter.data.group import Group
from canter.errors import UsageError
from canter.learn.interface.offline import OfflineAlgorithm
from canter.plan.flight import Flight, Move
from canter.store.run import Run

_LEAST_REPEATS, _LEAST_BRANCHES = 8, 2
_ROUNDING, _SMALL_SHARE = 1e-6, 0.1


class Game(NamedTuple):
    """What random play has shown of an env with two agents.

    Attributes:
        is_competitive: Whether one agent's gain is the other's loss. None if no episode paid anything.
        is_perfect: Whether the players take turns and see the whole state. None if the play has not shown which.
        pays_only_outcome: Whether the returns add up to exactly 0, and only a game's last move is rewarded.
    """

    is_competitive: bool | None
    is_perfect: bool | None
    pays_only_outcome: bool


def is_undecided(run: Run, groups: Sequence[Group]) -> bool:
    """Whether the run may be one of self-play, and some setting for that is unset."""
    is_pair = groups[0].multi_agent and sum(len(group.agents) for group in groups) == 2
    is_pair &= not isinstance(run.algorithm, OfflineAlgorithm)
    if (run.self_play or run.game) and not is_pair:
        raise UsageError("self_play and game need a PettingZoo env with two agents to train on.")
    is_unset = None in (run.self_play, run.game, run.negamax)
    return is_pair and is_unset and run.self_play is not False and not run.matchmaker


def choices(run: Run, game: Game, can_alternate: bool) -> Iterator[tuple[str, Choice]]:
    """The unset ones of `self_play`, `game` and `negamax`."""
    if run.self_play is None:
        if not (game.is_competitive or run.game):
            is_unknown = game.is_competitive is None
            cause = "random play earned nothing" if is_unknown else "one agent's gain is not the other's loss"
            yield "self_play", Choice(False, f"{cause}. Set self_play=True if they compete")
            return
        reason = "one player's gain is the other's loss, so it plays a league against itself and its past selves"
        yield "self_play", Choice(True, reason)
    if run.game is None:
        yield "game", _KINDS[game.is_perfect]
    if run.negamax is None:
        if (run.game == "perfect" or (not run.game and game.is_perfect)) and game.pays_only_outcome and can_alternate:
            yield "negamax", Choice(True, "only the outcome pays, so one player's value is the other's, negated")
        else:
            yield "negamax", Choice(False, "each player's moves are valued by its own returns")


_KINDS = {
    True: Choice("perfect", "players take turns, and each sees the other's move and nothing that is left to chance"),
    False: Choice("imperfect", "players move at once, or meet chance or hidden moves, so the policy stays mixed"),
    None: Choice(
        "imperfect", "random play has not shown that nothing is hidden, and a mixed policy is safe either way"
    ),
}


def game_in(flights: Sequence[Flight]) -> Game:
    paying = [episode for flight in flights for episode in flight.episodes if any(episode.returns.values())]
    returns = [list(episode.returns.values()) for episode in paying]
    is_zero_sum = all(abs(sum(both)) <= _ROUNDING * sum(map(abs, both)) for both in returns)
    all_episodes = [episode for flight in flights for episode in flight.episodes]
    is_competitive = (is_zero_sum or _is_constant_sum(all_episodes)) if paying else None
    has_turns = all(flight.moves is not None for flight in flights)
    is_perfect = has_turns and _is_perfect([move for flight in flights for move in flight.moves or ()])
    return Game(is_competitive, is_perfect, is_zero_sum and not any(flight.rewards.any() for flight in flights))


def _is_constant_sum(episodes: Sequence[Episode]) -> bool:
    """Whether each player wins some games, and the two returns of those have one sum, but for a cost for each move.

    A draw must pay no more in all than a decided game, and neither player less than a loss. Otherwise the players
    gain by agreeing, as in the prisoner's dilemma.
    """
    agents = list({agent: None for episode in episodes for agent in episode.returns})
    returns = np.array([[episode.returns.get(agent, 0.0) for agent in agents] for episode in episodes])
    lead, lengths = returns[:, 0] - returns[:, -1], np.array([[1, episode.length] for episode in episodes], float)
    is_decided = abs(lead) > abs(lead).max() / 2
    if len(set(np.sign(lead[is_decided]).tolist())) < 2 or is_decided.sum() < 4:
        return False
    totals, tolerance = returns.sum(1), _SMALL_SHARE * abs(lead).max()
    surplus = totals - lengths @ np.linalg.lstsq(lengths[is_decided], totals[is_decided])[0]
    least = returns.min(1) - (totals - surplus) / 2
    is_like_a_draw = (surplus <= tolerance) & (least >= least[is_decided].min() - tolerance)
    return bool((abs(surplus[is_decided]) <= tolerance).all() and is_like_a_draw.all())


def _is_perfect(moves: Sequence[Move]) -> bool | None:
    """Whether a position and a move settle what the other player sees, and what that player sees tells the move.

    A die or a hidden card makes one move lead to several replies, and only games from different seeds can show that.
    A hidden move makes several moves lead to one reply.
    """
    seen: defaultdict[bytes, defaultdict[bytes, list[Move]]] = defaultdict(lambda: defaultdict(list))
    for move in moves:
        seen[move.position][move.action].append(move)
    repeated = [same for by_action in seen.values() for same in by_action.values()]
    if any(len({move.reply for move in same}) > 1 for same in repeated):
        return False
    if any(len({same[0].reply for same in by_action.values()}) < len(by_action) for by_action in seen.values()):
        return False
    repeats = sum(len({move.seed for move in same}) - 1 for same in repeated)
    branches = sum(len(by_action) - 1 for by_action in seen.values())
    return (repeats >= _LEAST_REPEATS and branches >= _LEAST_BRANCHES) or None
