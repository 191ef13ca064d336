"""The interface of an algorithm that learns from a replay buffer, and the data that it is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from gymnasium import spaces

from canter.data.choice import Choice
from canter.data.layout import Space
from canter.errors import UsageError, require_between, require_counts
from canter.learn.interface.algorithm import Algorithm
from canter.learn.interface.batches import HISTORY, History, Rows, Windows
from canter.learn.interface.facts import Facts
from canter.nets.network import Network
from canter.nets.ops import Tensor
from canter.nets.readers.features import Inputs

_ACTIONS = {"greedy": spaces.Discrete, "stochastic": spaces.Space, "squashed": spaces.Box, "deterministic": spaces.Box}


@dataclass(frozen=True, kw_only=True)
class Transitions(Rows):
    """B transitions of up to `n_steps` steps each. The target of each is `reward + discount * value(next_obs)`."""

    obs: Inputs
    """In the form that networks take, with the action mask if there is one."""
    action: Tensor
    """`[B]`, the index of a discrete action; or `[B, width]`, in units where the bounds are -1 and 1."""
    reward: Tensor
    """`[B]`, the discounted sum over the steps."""
    discount: Tensor
    """`[B]`, gamma to the power of the steps taken, or 0 after termination. A time limit keeps it."""
    next_obs: Inputs
    _between: Callable[[], tuple[Inputs, Tensor]]

    @property
    def between(self) -> tuple[Inputs, Tensor]:
        """The `B * (n_steps - 1)` observations on the way to `next_obs`, and the discount `[B, n_steps - 1]` at each.

        That is 0 past the end of a transition.
        """
        return self._between()


def transitions(windows: Windows, normalized: bool, number: Tensor) -> Transitions:
    """One of the minibatches that a replay has drawn."""
    columns = {name: column[number] for name, column in windows.columns.items()}

    def observations(name: str) -> dict[str, Any]:
        inputs = windows.observations(name, number)
        if f"{HISTORY}/starts" in columns:
            stretches = windows.observations(HISTORY, number)
            inputs[HISTORY] = History(stretches, columns[f"{HISTORY}/starts"], columns[f"{HISTORY}/{name}"])
        return inputs

    return Transitions(
        obs=observations("obs"),
        action=columns["action"],
        reward=columns["reward"],
        discount=columns["discount"],
        next_obs=observations("next_obs"),
        normalized=normalized,
        _between=lambda: (observations("between"), columns["between"]),
    )


@dataclass(frozen=True, kw_only=True)
class OffPolicyAlgorithm(Algorithm):
    """Trains networks on minibatches from a replay buffer. A subclass sets `policy_kind`, and writes `networks`.

    A loss is given each network by its name, as `nets.name`, and its target network as `nets.target.name`:

        "greedy" actor          nets.actor(obs)             each action's value [B, actions], masked
        "deterministic" actor   nets.actor(obs)             action [B, width]
        "stochastic" actor      nets.actor(obs)             a distribution over actions
        "squashed" actor        nets.actor(obs)             likewise
                                nets.actor(obs, normal)     action [B, width] and its log-probability [B]
        critics                 nets.critics(obs, action)   [count, B]
        critics, if Discrete    nets.critics(obs)           each action's value [count, B, actions]
        value                   nets.value(obs)             [count, B]
        a module                nets.name(obs, *args)       what its apply gives, stacked [count, ...]
        coefficient             nets.temperature            a scalar
    """

    buffer_size: int = 1_000_000
    """Transitions that each policy's replay holds."""
    warmup_steps: int | None = None
    """Transitions that a policy takes at random before it learns. By default 5% of the run, from 1,000 to 10,000."""
    updates: int | None = None
    """Gradient steps in a round. By default one for every two new transitions."""
    n_steps: int = 1
    """Real rewards in each target before it bootstraps."""
    recency: float | None = None
    """Favours new transitions in replay. At 0 draws are uniform, and at 1 the newest quarter gets half of them."""
    her: int = 0
    """In a goal env, transitions that get a goal reached later in their episode, for each that keeps its own."""
    sequence_length: int = 8
    """With memory, the earlier steps that the networks see before each transition: from this many to twice as many."""

    default_network: ClassVar[Network] = Network(hidden=(128, 128), activation="relu")
    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, *self._given("buffer_size", "n_steps"), "sequence_length")
        require_counts(self, "her", least=0)
        require_counts(self, "warmup_steps", least=0, optional=True)
        require_counts(self, "updates", optional=True)
        if self.recency is not None:
            require_between("recency", self.recency, 0, 10)

    def read_minibatches(
        self, nets: Any, windows: Windows, shared: Rows
    ) -> tuple[Callable[[Tensor], Rows], dict[str, Tensor]]:
        return partial(transitions, windows, shared.normalized), {}

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        warm_up = min(max((facts.steps or 0) // 20, 1_000), 10_000)
        # Q-learning's errors add up over the horizon, so it looks less far ahead than a policy gradient may.
        gamma = facts.gamma(longest_horizon=100)
        if self.her and facts.episodes and (horizon := max(facts.episodes.length, 10)) < 1 / (1 - gamma.value):
            reason = f"a relabelled goal is reached within its episode, so it looks {horizon:.0f} steps ahead"
            gamma = Choice(round(1 - 1 / horizon, 4), reason)
        return super().defaults(facts) | {
            "rollout_steps": Choice(64, "the usual round for this algorithm"),
            "warmup_steps": Choice(
                warm_up, "after a short warm-up, a policy often settles on the first thing it finds"
            ),
            "gamma": gamma,
        }

    def is_bold(self, facts: Facts) -> bool:
        return super().is_bold(facts) and not self.her

    def narrow_layers(self, facts: Facts) -> dict[str, Choice]:
        """Gives narrower hidden layers than the usual ones, if the run gets the bold defaults."""
        reason = f"an observation of {facts.vector_size} numbers needs no more, and they cost less"
        is_ours = self.default_network is OffPolicyAlgorithm.default_network
        return {"hidden": Choice((64, 64), reason)} if is_ours and self.is_bold(facts) else {}

    def check(self, action_space: Space, network: Network) -> None:
        name, kind = type(self).__name__, getattr(self, "policy_kind", None)
        if kind not in _ACTIONS:
            raise UsageError(f"{name} must set policy_kind to one of {', '.join(map(repr, _ACTIONS))}, not {kind!r}.")
        if not isinstance(action_space, wanted := _ACTIONS[kind]):
            others = {spaces.Box: "SAC or PPO", spaces.Discrete: "DQN or PPO"}.get(type(action_space), "PPO")
            raise UsageError(
                f"{name} needs {wanted.__name__} actions, and this env's are {action_space}. Use {others}."
            )
        if self.her and (network.memory or (network.frames or 1) > 1):
            raise UsageError(
                "her gives a transition another goal, so it cannot go with memory or frames of the old one."
            )
