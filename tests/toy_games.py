"""Small PettingZoo envs for the tests."""

import itertools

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


class RockPaysDouble(pettingzoo.ParallelEnv):
    """Rock, paper, scissors. The equilibrium is a quarter, a half and a quarter."""

    possible_agents, PAY = ("a", "b"), ((0, -1, 2), (1, 0, -1), (-2, 1, 0))

    def __init__(self):
        self.metadata = {}

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {"a": 0, "b": 0}, {}

    def step(self, actions):
        self.agents, pay = [], float(self.PAY[actions["a"]][actions["b"]])
        return {"a": 0, "b": 0}, {"a": pay, "b": -pay}, {"a": True, "b": True}, {"a": False, "b": False}, {}


class Kuhn(pettingzoo.AECEnv):
    """Kuhn poker: three cards, an ante of 1 and one bet of 1. Action 0 checks or folds, and 1 bets or calls."""

    possible_agents, TURNS = ("first", "second"), ("", "0", "1", "01")

    def __init__(self, render_mode=None):
        self.metadata, self.render_mode = {"render_modes": ["ansi"]}, render_mode

    def observation_space(self, agent):
        return spaces.Discrete(12)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.cards, self.moves = list(self.possible_agents), self.rng.permutation(3).tolist(), ""
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos, self.agent_selection = {"first": {}, "second": {}}, "first"

    def observe(self, agent):
        return self.sight(self.cards[agent == "second"], self.moves if self.moves in self.TURNS else "")

    @classmethod
    def sight(cls, card, moves):
        return 3 * cls.TURNS.index(moves) + card

    @staticmethod
    def pay(cards, moves):
        """Of the first player."""
        return {"10": 1, "010": -1}.get(moves) or (1 if moves == "00" else 2) * (1 if cards[0] > cards[1] else -1)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.moves += str(action)
        self.agent_selection = self.possible_agents[len(self.moves) % 2]
        if self.moves not in self.TURNS:
            pay = float(self.pay(self.cards, self.moves))
            self.rewards, self.terminations = {"first": pay, "second": -pay}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        return None

    def render(self):
        return f"Your card is {self.cards[self.agent_selection == 'second']}. Moves so far: {self.moves}"


def exploitability(bets):
    """What a best response wins a hand, as the mean over the seats. `bets` has the chance of action 1 at each sight."""

    def value(cards, moves, chances):
        if moves not in Kuhn.TURNS:
            return Kuhn.pay(cards, moves)
        chance = chances[Kuhn.sight(cards[len(moves) % 2], moves)]
        return chance * value(cards, moves + "1", chances) + (1 - chance) * value(cards, moves + "0", chances)

    total = 0.0
    for seat, sign in enumerate((1, -1)):
        sights = [Kuhn.sight(card, moves) for moves in Kuhn.TURNS if len(moves) % 2 == seat for card in range(3)]
        plans = (
            dict(enumerate(bets)) | dict(zip(sights, plan, strict=True)) for plan in itertools.product((0, 1), repeat=6)
        )
        total += max(
            sign * sum(value(cards, "", plan) for cards in itertools.permutations(range(3), 2)) / 6 for plan in plans
        )
    return total / 2


class Nim(pettingzoo.AECEnv):
    """Take one, two or three from a pile. Whoever empties it wins."""

    possible_agents = ("a", "b")

    def __init__(self, is_blind=False, pays_on_the_way=False, render_mode=None):
        self.metadata, self.is_blind, self.pays_on_the_way = {"render_modes": ["ansi"]}, is_blind, pays_on_the_way

    def observation_space(self, agent):
        return spaces.Discrete(14)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.pile, self.agent_selection = list(self.possible_agents), self.rng.integers(9, 14), "a"
        self._cumulative_rewards, self.infos = dict.fromkeys(self.agents, 0.0), {"a": {}, "b": {}}
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def observe(self, agent):
        return 0 if self.is_blind else self.pile

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.pile, self.agent_selection = max(self.pile - action - 1, 0), "ab"[mover == "a"]
        pay = float(self.pile == 0) + 0.125 * action * self.pays_on_the_way
        self._cumulative_rewards[mover], self.rewards = 0.0, {mover: pay, self.agent_selection: -pay}
        self.terminations = dict.fromkeys(self.agents, self.pile == 0)
        return self._accumulate_rewards()

    def render(self):
        return f"{self.pile} are left"


class InARow(pettingzoo.AECEnv):
    """Place stones on a board, until `needed` of one player's are in a row or a column. Each move costs `toll`."""

    possible_agents, metadata = ("a", "b"), {}

    def __init__(self, side=3, needed=3, pays=(1, -1), toll=0.0, slips=0.0):
        self.side, self.needed, self.pays, self.toll, self.slips = side, needed, pays, toll, slips
        board, mask = spaces.Box(0, 1, (side, side, 2), np.int8), spaces.MultiBinary(side**2)
        self.spaces = spaces.Dict({"board": board, "action_mask": mask}), spaces.Discrete(side**2)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), "a"
        self.stones = {agent: np.zeros((self.side, self.side), np.int8) for agent in self.agents}
        self._cumulative_rewards, self.infos = dict.fromkeys(self.agents, 0.0), {"a": {}, "b": {}}
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def observe(self, agent):
        board = np.stack([self.stones[agent], self.stones["ab"[agent == "a"]]], -1)
        return {"board": board, "action_mask": (1 - board.sum(-1)).ravel().astype(np.int8)}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        free = self.observe(mover)["action_mask"].nonzero()[0]
        row, column = divmod(self.rng.choice(free) if self.rng.random() < self.slips else action, self.side)
        stones, self.agent_selection = self.stones[mover], "ab"[mover == "a"]
        stones[row, column] = 1
        has_won = any(b"\1" * self.needed in line.tobytes() for line in (stones[row], stones[:, column]))
        self._cumulative_rewards[mover] = 0.0
        self.rewards = {mover: has_won * self.pays[0] - self.toll, self.agent_selection: has_won * self.pays[1]}
        self.terminations = dict.fromkeys(self.agents, has_won or len(free) == 1)
        return self._accumulate_rewards()
