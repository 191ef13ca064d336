"""The interface of an algorithm that learns from a replay buffer, and the data that it is shown."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

from gymnasium import spaces

from canter.data.layout import Space
from canter.errors import UsageError, require_counts
from canter.learn.algorithm import Algorithm, Loss
from canter.nets.features import Inputs
from canter.nets.network import Network
from canter.nets.ops import Tensor


@dataclass(frozen=True, kw_only=True)
class Transitions:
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
    normal: Callable[[tuple[int, ...]], Tensor]
    """Draws new standard normal numbers of a shape, from the run's seed."""
    metrics: dict[str, Tensor]
    """What the earlier losses of this gradient step have logged."""
    normalized: bool = False
    """Whether rewards have been brought to a standard scale, and not clipped, as they are by default."""
    _between: Callable[[], tuple[Inputs, Tensor]]

    @cached_property
    def between(self) -> tuple[Inputs, Tensor]:
        """The `B * (n_steps - 1)` observations on the way to `next_obs`, and the discount `[B, n_steps - 1]` at each.

        That is 0 past the end of a transition.
        """
        return self._between()


@dataclass(frozen=True)
class Trainable:
    """One network of an off-policy algorithm, and how it learns.

    Attributes:
        kind: The `"actor"` is the policy. `"critics"` value observations with continuous actions. A `"coefficient"` is
            one positive number, which starts at 1 and is learnt through its logarithm.
        loss: `loss(nets, batch)`. Its gradient is taken for this network alone, so the others need no `stop_gradient`.
        count: The number of critics. They share an encoder, which is not the actor's.
        every: It learns on one gradient step in this many.
        learning_rate: By default the algorithm's.
        tau: Gives it a target network, which moves this far towards it after each step on which all networks learn.
        target_interval: Gives it a target network, which is a copy made after this many transitions, between rounds.
    """

    kind: Literal["actor", "critics", "coefficient"]
    loss: Callable[[Any, Transitions], Loss]
    _: KW_ONLY
    count: int = 1
    every: int = 1
    learning_rate: float | None = None
    max_grad_norm: float | None = None
    tau: float | None = None
    target_interval: int | None = None

    @property
    def has_target(self) -> bool:
        return self.tau is not None or self.target_interval is not None


@dataclass(frozen=True, kw_only=True)
class OffPolicyAlgorithm(Algorithm):
    """Trains networks on minibatches from a replay buffer. A subclass sets `policy_kind`, and writes `networks`.

    A loss is given each network by its name, as `nets.name`, and its target network as `nets.target.name`:

        "greedy" actor          nets.actor(obs)             each action's value [B, actions], masked
        "deterministic" actor   nets.actor(obs)             action [B, width]
        "squashed" actor        nets.actor(obs, normal)     action [B, width] and its log-probability [B]
        critics                 nets.critics(obs, action)   [count, B]
        coefficient             nets.temperature            a scalar
    """

    rollout_steps: int = 64
    """Steps of each env in a round."""
    buffer_size: int = 1_000_000
    """Transitions that each policy's replay holds."""
    warmup_steps: int | None = None
    """Transitions that a policy takes at random before it learns. By default 1% of the run, from 1,000 to 10,000."""
    updates: int | None = None
    """Gradient steps in a round. By default one for every two new transitions."""
    n_steps: int = 1
    """Real rewards in each target before it bootstraps."""
    her: int = 0
    """In a goal env, transitions that get a goal reached later in their episode, for each that keeps its own."""

    default_network: ClassVar[Network] = Network(hidden=(128, 128), activation="relu")
    default_num_envs: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "buffer_size", "n_steps")
        require_counts(self, "her", least=0)
        require_counts(self, "warmup_steps", least=0, optional=True)
        require_counts(self, "updates", optional=True)

    def networks(self) -> dict[str, Trainable]:
        """The networks by name, in the order in which they learn in each gradient step. Just one is the actor."""
        raise UsageError(f"{type(self).__name__} must define networks(self), which returns a dict of canter.Trainable.")

    def exploration(self, progress: float) -> float:
        """A greedy policy's chance of a random action, or the deviation of a deterministic one's noise."""
        return 0.0

    def check(self, action_space: Space, network: Network) -> None:
        name, kind = type(self).__name__, getattr(self, "policy_kind", None)
        if kind not in ("greedy", "squashed", "deterministic"):
            raise UsageError(f"{name} must set policy_kind to 'greedy', 'squashed' or 'deterministic', not {kind!r}.")
        if not isinstance(action_space, wanted := spaces.Discrete if kind == "greedy" else spaces.Box):
            others = {spaces.Box: "SAC or PPO", spaces.Discrete: "DQN or PPO"}.get(type(action_space), "PPO")
            raise UsageError(
                f"{name} needs {wanted.__name__} actions, and this env's are {action_space}. Use {others}."
            )
        if network.memory:
            raise UsageError(f"{name} cannot train a network with memory. Use PPO, or stack frames in the env.")
