"""Self-play on Connect Four, and then fine-tuning against a script that it has not met before."""

import tempfile

import numpy as np

import canter

GAME = "classic/connect_four-v3"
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


def against_the_script(agents, rng):
    return {agents[rng.integers(2)]: "script"}


def share_won(trainer: canter.Trainer) -> float:
    games = [trainer.evaluate(250, lineup={seat: "script"}).returns for seat in ("player_0", "player_1")]
    return float(np.mean(np.equal(games, 1)))


def main(steps: int = 1_000_000, steps_to_fine_tune: int = 200_000) -> float:
    with tempfile.TemporaryDirectory() as out:
        with canter.Trainer(GAME, out=out) as trainer:
            trainer.train(steps)
        with canter.Trainer(GAME, start_from=out, matchmaker=against_the_script) as trainer:
            trainer.add_policy("script", script=win_or_block)
            print(f"After self-play alone, the policy wins {share_won(trainer):.1%} of its games against the script")
            trainer.train(steps_to_fine_tune)
            return share_won(trainer)


if __name__ == "__main__":
    print(f"After fine-tuning, it wins {main():.1%}")
