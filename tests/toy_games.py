"""Small PettingZoo envs for the tests."""

import gymnasium
import numpy as np
import pettingzoo
from gymnasium import spaces
from toys import UNIT, fail


class Comings(pettingzoo.ParallelEnv):
    """Six steps. `stayer` is there throughout, `leaver` dies on step 2, and `joiner` appears on step 3."""

    possible_agents = ("stayer", "leaver", "joiner")

    def __init__(self, joiner_space=UNIT):
        self.metadata, self.joiner_space = {}, joiner_space

    def observation_space(self, agent):
        return self.joiner_space if agent == "joiner" else UNIT

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.clock = ["stayer", "leaver"], 0
        return self.show(self.agents), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.clock += 1
        seen = self.agents + ["joiner"] * (self.clock == 3)
        terminated = {agent: agent == "leaver" and self.clock == 2 for agent in seen}
        truncated = dict.fromkeys(seen, self.clock == 6)
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        return self.show(seen), dict.fromkeys(actions, float(self.clock)), terminated, truncated, {}

    def show(self, agents):
        return {agent: np.full(self.observation_space(agent).shape, self.clock, np.float32) for agent in agents}


class Turns(pettingzoo.AECEnv):
    """Agents move in a random order. Each move pays every agent a random amount, and all of it is logged."""

    possible_agents = ("a", "b", "c")

    def __init__(self, dies_at=None):
        self.metadata, self.dies_at, self.lifetime = {}, dies_at, 0
        self.log = {agent: [] for agent in self.possible_agents}  # [obs, action, reward, next obs, terminated]

    def observation_space(self, agent):
        return UNIT

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.open = list(self.possible_agents), {}
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.clock, self.agent_selection = self.rng.integers(1000) * 1000, "a"

    def observe(self, agent):
        if entry := self.open.pop(agent, None):
            self.log[agent].append([*entry, float(self.clock), self.terminations[agent]])
        return np.float32([self.clock])

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        self.lifetime += 1
        if self.lifetime == self.dies_at:
            fail("kill")
        self.open[agent] = [float(self.clock), int(action), 0]
        self.clock += 1
        self._cumulative_rewards[agent] = 0
        self.rewards = {other: int(self.rng.integers(5)) for other in self.agents}
        for other, entry in self.open.items():
            entry[2] += self.rewards[other]
        self._accumulate_rewards()
        everyone = self.rng.random() < 0.1
        self.terminations = {other: bool(everyone or self.rng.random() < 0.05) for other in self.agents}
        survivors = [other for other in self.agents if not self.terminations[other]] or self.agents
        self.agent_selection = survivors[self.rng.integers(len(survivors))]
        return self._deads_step_first()


class CartPoles(pettingzoo.ParallelEnv):
    """Independent CartPoles. An agent whose pole falls is out until all have fallen."""

    def __init__(self, count):
        self.metadata, self.envs = {}, {f"cart_{k}": gymnasium.make("CartPole-v1").unwrapped for k in range(count)}
        self.possible_agents = list(self.envs)

    def observation_space(self, agent):
        return self.envs["cart_0"].observation_space

    def action_space(self, agent):
        return self.envs["cart_0"].action_space

    def reset(self, seed=None, options=None):
        self.agents, self.clock = list(self.envs), 0
        return {a: env.reset(seed=seed and seed + k)[0] for k, (a, env) in enumerate(self.envs.items())}, {}

    def step(self, actions):
        self.clock += 1
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        obs, rewards, terminated = ({agent: result[k] for agent, result in results.items()} for k in range(3))
        self.agents = [agent for agent in actions if not terminated[agent] and self.clock < 200]
        return obs, rewards, terminated, dict.fromkeys(actions, self.clock == 200), {}


class Weather(pettingzoo.ParallelEnv):
    """Each step pays a number that is drawn for the episode. Only `state()`, or else the lookout, shows it."""

    possible_agents = ("sailor", "lookout")

    def __init__(self, has_state=True):
        self.metadata, self.has_state = {}, has_state

    def observation_space(self, agent):
        return UNIT

    def action_space(self, agent):
        return spaces.Discrete(2)

    def state(self):
        return np.float32([self.pay, self.clock]) if self.has_state else super().state()

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.clock, self.pay = list(self.possible_agents), 0, self.rng.normal()
        return self.show(), {}

    def step(self, actions):
        self.clock += 1
        self.agents = self.agents * (self.clock < 4)
        over = dict.fromkeys(actions, self.clock == 4)
        return self.show(), dict.fromkeys(actions, self.pay), over, dict.fromkeys(actions, False), {}

    def show(self):
        return {"sailor": np.float32([self.clock]), "lookout": np.float32([self.clock if self.has_state else self.pay])}
