"""The envs that the workloads use."""

import time
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces


def pong():
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def blind_cartpole():
    """Without its two velocities, CartPole needs memory."""
    env, positions = gymnasium.make("CartPole-v1"), np.float32([1, 0, 1, 0])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs * positions, env.observation_space)


FACTORIES = {
    "cartpole": partial(gymnasium.make, "CartPole-v1"),
    "lunar": partial(gymnasium.make, "LunarLander-v3"),
    "pendulum": partial(gymnasium.make, "Pendulum-v1"),
    "cheetah": partial(gymnasium.make, "HalfCheetah-v5"),
    "pong": pong,
    "blind-cartpole": blind_cartpole,
}


class Delayed(gymnasium.Wrapper):
    """Each step also takes `seconds`, asleep or at work."""

    def __init__(self, name, seconds, asleep):
        super().__init__(FACTORIES[name]())
        self.seconds, self.asleep = seconds, asleep

    def step(self, action):
        end = time.perf_counter() + self.seconds
        if self.asleep:
            time.sleep(self.seconds)
        while time.perf_counter() < end:
            pass
        return self.env.step(action)


class Entities(gymnasium.Env):
    """Sets of entities of 10 floats: 5 on average and 100 at most. `padded` fills them out and adds a mask."""

    action_space = spaces.Discrete(4)

    def __init__(self, padded):
        self.padded, entity = padded, spaces.Box(-1, 1, (10,))
        full = spaces.Dict({"entities": spaces.Box(-1, 1, (100, 10)), "present": spaces.MultiBinary(100)})
        self.observation_space = full if padded else spaces.Sequence(entity, stack=True)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action == 0), self.np_random.random() < 0.01, False, {}

    def observe(self):
        count = 100 if self.np_random.random() < 0.002 else self.np_random.poisson(4.81)
        entities = self.np_random.uniform(-1, 1, (count, 10)).astype(np.float32)
        if not self.padded:
            return entities
        return {
            "entities": np.pad(entities, ((0, 100 - count), (0, 0))),
            "present": (np.arange(100) < count).view(np.int8),
        }


def cartpoles(count, everyone_acts=False):
    """A parallel env of independent CartPoles. An agent whose pole falls is out, unless `everyone_acts`."""
    import pettingzoo

    class CartPoles(pettingzoo.ParallelEnv):
        def __init__(self):
            self.metadata, self.render_mode = {"name": "cartpoles"}, None
            self.envs = {f"cart_{k}": gymnasium.make("CartPole-v1") for k in range(count)}
            self.possible_agents = list(self.envs)
            self.spaces = self.envs["cart_0"].observation_space, self.envs["cart_0"].action_space

        def observation_space(self, agent):
            return self.spaces[0]

        def action_space(self, agent):
            return self.spaces[1]

        def reset(self, seed=None, options=None):
            self.agents, self.steps = list(self.envs), 0
            seeds = [None if seed is None else seed + k for k in range(count)]
            return {a: env.reset(seed=s)[0] for (a, env), s in zip(self.envs.items(), seeds, strict=True)}, {}

        def step(self, actions):
            self.steps += 1
            obs, rewards, terminated, truncated = {}, {}, {}, {}
            for agent, action in actions.items():
                obs[agent], rewards[agent], terminated[agent], truncated[agent], _ = self.envs[agent].step(action)
                if everyone_acts:
                    if terminated[agent]:
                        obs[agent], rewards[agent], terminated[agent] = self.envs[agent].reset()[0], 0.0, False
                    truncated[agent] = self.steps == 500
            self.agents = [agent for agent in actions if not (terminated[agent] or truncated[agent])]
            return obs, rewards, terminated, truncated, {}

    return CartPoles()
