"""PettingZoo's chess, with the cost that the doctor names first taken out. It needs `pip install chess`.

canter doctor classic/chess-v6
canter doctor examples/quick_chess.py:QuickChess
"""

import chess
from pettingzoo.classic.chess.chess import raw_env


class Board(chess.Board):
    def mirror(self):
        """The original copies every move of the game, and mirroring then throws that copy away."""
        board = self.copy(stack=False)
        board.apply_mirror()
        return board


class QuickChess(raw_env):
    def reset(self, seed=None, options=None):
        super().reset(seed=seed, options=options)
        self.board = Board()
