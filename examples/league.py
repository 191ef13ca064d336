"""A league on Connect Four. The learner plays a scripted player, and copies of itself as it was."""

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


def main(steps: int = 1_200_000) -> float:
    past = []

    def matchmaker(agents, rng):
        opponent = past[rng.integers(len(past))] if past and rng.random() < 0.1 else "win_or_block"
        return dict(zip(agents, ["learner", opponent][:: rng.choice([1, -1])], strict=True))

    def snapshot(trainer, progress):
        if progress.rounds % 20 == 0:
            print(f"{progress.steps:,} steps: mean return {progress.by_policy['learner']['mean_return']:.2f}")
            past.append(f"v{progress.rounds}")
            trainer.add_policy(past[-1], copy_of="learner", frozen=True)
            if len(past) > 2:
                trainer.remove_policy(past.pop(0))

    with canter.Trainer(
        "classic/connect_four-v3",
        canter.PPO(
            rollout_steps=256,
            minibatch_size=256,
            epochs=4,
            learning_rate=2e-3,
            entropy_coef=0.01,
            anneal=True,
            gamma=0.95,
            gae_lambda=0.8,
        ),
        policy_for=lambda agent: "learner",
        matchmaker=matchmaker,
    ) as trainer:
        trainer.add_policy("win_or_block", script=win_or_block)
        trainer.train(steps, snapshot)
        print(trainer.tournament(["learner", *past[:1], "win_or_block", "random"], episodes=25))
        record = trainer.tournament(["learner", "win_or_block"], 250, deterministic=True).results["learner"]
    return record["win_or_block"].wins / 500


if __name__ == "__main__":
    print(f"The learner wins {main():.1%} of its games against the script")
