"""Your own network as the encoder: a Stable-Baselines3 features extractor on MiniGrid, or a Flax module on CartPole."""

import sys
import tempfile

import gymnasium
from minigrid.wrappers import ImgObsWrapper

import canter


def make_maze():
    return ImgObsWrapper(gymnasium.make("minigrid:MiniGrid-Empty-Random-6x6-v0"))


def torch_encoder():
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from torch import nn

    class GridExtractor(BaseFeaturesExtractor):
        def __init__(self, observation_space, features_dim=128):
            super().__init__(observation_space, features_dim)
            channels, height, width = observation_space.shape
            self.cnn = nn.Sequential(nn.Conv2d(channels, 16, 2), nn.ReLU(), nn.Conv2d(16, 32, 2), nn.ReLU())
            self.dense = nn.Sequential(
                nn.Flatten(), nn.Linear(32 * (height - 2) * (width - 2), features_dim), nn.ReLU()
            )

        def forward(self, observations):
            return self.dense(self.cnn(observations))

    # Channels first, as Stable-Baselines3 would build it.
    return canter.from_torch(GridExtractor(gymnasium.spaces.Box(0, 255, (3, 7, 7), "uint8")))


def flax_encoder():
    from flax import nnx

    rngs = nnx.Rngs(0)
    return canter.from_flax(nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.LayerNorm(64, rngs=rngs), nnx.gelu))


def main(framework: str = "torch", steps: int = 160_000) -> float:
    env, make_encoder = {"torch": (make_maze, torch_encoder), "flax": ("CartPole-v1", flax_encoder)}[framework]
    with tempfile.TemporaryDirectory() as out:
        network = canter.Network(encoder=make_encoder())
        with canter.Trainer(env, canter.PPO(epochs=4), network=network, total_steps=steps, out=out) as run:
            print(f"Mean return half way: {run.train(steps // 2).mean_return:.3g}")
        # A checkpoint holds the weights but no code, so the encoder is passed again.
        with canter.load(out, env, encoder=(encoder := make_encoder())) as run:
            run.train(steps // 2)
            print(f"The trained weights are in a {type(encoder.trained(run.policy)).__name__}")
            return run.evaluate(20, deterministic=False).mean


if __name__ == "__main__":
    print(f"Mean return after resuming: {main(*sys.argv[1:2]):.3g}")
