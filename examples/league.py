"""A self-play league on Connect Four. The learner is copied now and then, and plays its past selves."""

import canter

PLAYERS = ("player_0", "player_1")


def main(steps: int = 300_000) -> float:
    past = []

    def matchmaker(agents, rng):
        # None is a random player, which keeps the learner sharp against moves that no past self would make.
        opponents = [None, "learner", *past]
        names = ["learner", opponents[rng.integers(len(opponents))]]
        return dict(zip(agents, names[:: rng.choice([1, -1])], strict=True))

    def snapshot(trainer, progress):
        if progress.rounds % 10 == 0:
            past.append(f"v{progress.rounds}")
            trainer.add_policy(past[-1], copy_of="learner", frozen=True)
            if len(past) > 6:
                trainer.remove_policy(past.pop(0))

    with canter.Trainer(
        "classic/connect_four-v3",
        canter.PPO(rollout_steps=256, epochs=4, entropy_coef=0.02),
        policy_for=lambda agent: "learner",
        matchmaker=matchmaker,
    ) as trainer:
        trainer.train(steps, snapshot)
        games = [(me, trainer.evaluate(200, lineup={other: None})) for me, other in (PLAYERS, PLAYERS[::-1])]
    return sum(episode.returns[me] > 0 for me, result in games for episode in result.episodes) / 400


if __name__ == "__main__":
    print(f"The learner wins {main():.1%} of its games against a random player")
