"""Self-play in a game of turns with nothing hidden, where one player's value is the other's, negated."""

import numpy as np

from canter.data.group import REWARD, SIGN, TERMINATED, TURN
from canter.learn.sources.experience import Experience


def alternating(experience: Experience) -> Experience:
    """The moves of both seats in the order of play, each leading to the position that the other player then faces.

    A move is then judged at once, and not through the luck of the reply. That needs the reply to be this policy's too,
    and no reward before the game's end, since a transition's reward mixes those of both moves. Any other row keeps its
    own player's next observation.
    """
    outputs, rows = experience.outputs, experience.rows
    order = np.lexsort([outputs[TURN], experience.column // 2])
    column, outputs = experience.column[order], {name: array[order] for name, array in outputs.items()}
    reward, has_ended = outputs[REWARD], outputs[TERMINATED]
    is_answered = (np.diff(outputs[TURN], append=-1) == 1) & (np.roll(column, -1) == column ^ 1)
    is_decided_next = has_ended & np.roll(has_ended, -1) & (np.roll(reward, -1) == -reward)
    flips = is_answered & (is_decided_next | (~has_ended & (reward == 0)))
    is_last = ~flips & (experience.next[order] != np.append(order[1:], -1))
    places = np.concatenate([order, experience.next[order][is_last]])
    outputs |= {REWARD: np.where(flips, 0.0, reward), TERMINATED: has_ended & ~flips, SIGN: np.where(flips, -1.0, 1.0)}
    following = np.where(is_last, rows - 1 + is_last.cumsum(), np.arange(1, rows + 1))
    inputs = {name: field[places] for name, field in experience.inputs.items()}
    return Experience(inputs, following, outputs, column, experience.continues[order])
