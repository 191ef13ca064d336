"""Self-play on Connect Four, scored against a script that it never meets in training."""

import numpy as np

import canter

BITS = 2 ** (7 * np.arange(7) + np.arange(6)[::-1, None])  # A board as one number: 7 bits to a column, from the bottom.


def has_four(board: int) -> bool:
    return any((pairs := board & board >> gap) & pairs >> 2 * gap for gap in (1, 6, 7, 8))


def win_or_block(obs, mask):
    """Wins if it can, or else stops the other player from winning, or else plays at random."""
    mine, theirs = (int((obs["observation"][..., plane] * BITS).sum()) for plane in (0, 1))
    columns = mask.nonzero()[0].tolist()
    for board in (mine, theirs):
        for column in columns:
            lowest_free = ((mine | theirs) + (1 << 7 * column)) & ~(mine | theirs)
            if has_four(board | lowest_free):
                return column
    return columns[np.random.randint(len(columns))]


def main(steps: int = 1_000_000) -> float:
    with canter.Trainer("classic/connect_four-v3", baseline=win_or_block) as trainer:
        trainer.train(steps)
        return trainer.evaluate(500, best=True).returns.count(1) / 500


if __name__ == "__main__":
    print(f"The policy wins {main():.1%} of its games against the script")
