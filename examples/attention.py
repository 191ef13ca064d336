"""An encoder of one's own: attention over a varying number of entities. It is written once, for NumPy and JAX."""

import gymnasium
import numpy as np
from gymnasium import spaces

import canter


class FindTheMarked(gymnasium.Env):
    """Up to 12 entities, each of a colour. Name the colour of the marked one, or say 3 if there are none at all."""

    observation_space = spaces.Sequence(
        spaces.Dict({"colour": spaces.Discrete(3), "marked": spaces.Box(0, 1)}), stack=True
    )
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        count = max(self.np_random.integers(-2, 13), 0)
        colour, marked = self.np_random.integers(3, size=count), self.np_random.permutation(count) == 0
        self.answer = colour[marked][0] if count else 3
        self.obs = {"colour": colour, "marked": marked[:, None].astype(np.float32)}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class Attention:
    def init(self, rng, space):
        return {"embed": rng.normal(size=(4, 32)), "query": rng.normal(size=(32, 4)) / 32**0.5}

    def apply(self, ops, params, obs):
        """`obs` is a `Ragged` of B rows, whose `values` hold all their E entities."""
        xp = ops.xp
        colour = obs.values["colour"][:, None] == xp.arange(3)
        entities = xp.tanh(xp.concatenate([colour, obs.values["marked"]], -1) @ params["embed"])  # [E, 32]
        weights = ops.segment_softmax(entities @ params["query"], obs)  # [E, 4 heads]
        return ops.segment_sum(weights[:, :, None] * entities[:, None, :], obs).reshape(-1, 4 * 32)


def main(steps: int = 25_000) -> float:
    algorithm = canter.PPO(rollout_steps=32, epochs=4, entropy_coef=0.1)
    with canter.Trainer(FindTheMarked, algorithm, network=canter.Network(encoder=Attention())) as trainer:
        trainer.train(steps)
        return trainer.evaluate(200).mean


if __name__ == "__main__":
    print(f"Right in {main():.0%} of the episodes")
