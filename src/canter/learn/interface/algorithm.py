"""What every algorithm has: settings in a frozen dataclass. `docs/own-algorithm.md` shows how to write one."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from canter.data.choice import Choice
from canter.data.layout import Space
from canter.errors import UsageError, require_between, require_choice, require_counts, warn
from canter.learn.interface.batches import Rows, Windows
from canter.learn.interface.facts import Facts
from canter.learn.interface.schedules import OpenFloat, OpenInt, OpenSchedule, Points, require_schedule
from canter.learn.interface.trainable import Trainable
from canter.nets.actions.head import Kind
from canter.nets.network import Network
from canter.nets.ops import Tensor

OTHER_NAMES = {
    **dict.fromkeys(("lr", "lr_schedule"), "learning_rate"),
    **dict.fromkeys(("n_steps", "num_steps", "train_freq", "rollout_fragment_length"), "rollout_steps"),
    **dict.fromkeys(("batch_size", "sgd_minibatch_size"), "minibatch_size"),
    **dict.fromkeys(("n_epochs", "num_epochs", "update_epochs"), "epochs"),
    **dict.fromkeys(("ent_coef", "entropy_coeff"), "entropy_coef"),
    **dict.fromkeys(("vf_coef", "vf_loss_coeff"), "value_coef"),
    **dict.fromkeys(("clip_param", "clip_coef"), "clip_range"),
    **dict.fromkeys(("n_timesteps", "total_timesteps", "timesteps"), "steps"),
    "discount": "gamma",
    "lambda_": "gae_lambda",
    "gradient_steps": "updates",
    "learning_starts": "warmup_steps",
    "target_update_interval": "target_interval",
    "exploration_final_eps": "final_epsilon",
    "net_arch": "hidden",
    "n_envs": "num_envs",
}
"""What Stable-Baselines3, RLlib and CleanRL call canter's settings."""

PRECONDITIONED = Choice(True, "a small dense network then learns in fewer steps, at little more cost")


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """The base of `OnPolicyAlgorithm` and `OffPolicyAlgorithm`."""

    rollout_steps: OpenInt = None
    """Steps of each env in a round. By default at most 128 on-policy, 256 for DQN, and otherwise 64."""
    minibatch_size: int = 128
    """Transitions in each gradient step."""
    learning_rate: OpenSchedule = None
    """Adam's step size: a number, or a schedule of (share of the run, value) pairs. By default canter chooses."""
    gamma: OpenFloat = None
    """The discount. By default canter chooses it, from the episodes of a pilot."""
    precondition: bool | None = None
    """Use SOAP, which is Adam in a rotated basis. By default PPO and DQN do in a plain run."""
    average_weights: bool | None = None
    """Evaluate and save a running average of the actor's weights. By default SAC does in a plain run."""

    policy_kind: ClassVar[Kind]
    default_network: ClassVar[Network]
    default_num_envs: ClassVar[int]

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        for name in settings.keys() & OTHER_NAMES.keys():
            if OTHER_NAMES[name] in (known := inspect.signature(cls.__init__).parameters) and name not in known:
                raise TypeError(f"{cls.__name__} has no setting {name}. Did you mean {OTHER_NAMES[name]}?")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        require_counts(self, *self._given("rollout_steps", "minibatch_size"))
        if self._given("learning_rate"):
            require_schedule(self, "learning_rate")
        if self._given("gamma"):
            require_between("gamma", self.gamma, 0, 1)
        for name in ("precondition", "average_weights"):
            require_choice(name, getattr(self, name), (None, False, True))

    def _given(self, *names: str) -> list[str]:
        """Those of the settings that are not left for canter to choose."""
        may_be_unset = {name for kind in type(self).__mro__ for name, default in vars(kind).items() if default is None}
        return [name for name in names if getattr(self, name) is not None or name not in may_be_unset]

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        """A value, with its reason, for each setting that may be None. canter takes those that the user has not set."""
        return {"learning_rate": Choice(1e-3, "the usual rate for Adam")}

    def network_defaults(self, facts: Facts) -> dict[str, Choice]:
        """Gives settings of `Network` with their reasons, which canter takes if the user has given no network."""
        return {}

    def is_bold(self, facts: Facts) -> bool:
        """Whether to take the defaults that learn soonest. They suit one another, and not the user's own optimiser."""
        return facts.is_plain and self.learning_rate is None and self.precondition is not False

    @staticmethod
    def falling_rate(rate: float) -> Choice:
        """A learning rate that falls fiftyfold over the budget. A run that goes on past its budget gets half of it."""
        points = [(0, rate), (1, rate / 50), (1, rate / 2)]
        return Choice(points, "a rate that falls over the budget steadies the policy")

    def can_alternate(self) -> bool:
        """Whether it can value a move in a game by the other player's value of the position that the move leaves."""
        return False

    def networks(self) -> dict[str, Trainable]:
        """The networks by name, in the order in which they learn in each gradient step. Just one is the actor."""
        raise UsageError(f"{type(self).__name__} must define networks(self), which returns a dict of canter.Trainable.")

    def should_stop(self, metrics: dict[str, Tensor]) -> Tensor:
        """Whether a minibatch with these metrics ends the round's learning. The first step is always taken."""
        return False

    def exploration(self, progress: float) -> float:
        """A greedy or squashed policy's chance of a random action, or the deviation of a deterministic one's noise."""
        return 0.0

    def read_minibatches(
        self, nets: Any, windows: Windows, shared: Rows
    ) -> tuple[Callable[[Tensor], Rows], dict[str, Tensor]]:
        """Runs in the update before its loop. Gives a function from a minibatch's number to itself, and any metrics."""
        raise NotImplementedError

    def schedule(self, progress: float) -> dict[str, float]:
        """The settings that change over a run, by name, as `progress` runs from 0 to 1. Losses find them on `self`."""
        return {}

    def check(self, action_space: Space, network: Network) -> None:
        """Raises a `UsageError` if the algorithm cannot serve these."""


def with_settings(algorithm: Any, settings: Mapping[str, Any]) -> Any:
    """As `dataclasses.replace`, but unchecked, since the values may be JAX's tracers."""
    changed = copy.copy(algorithm) if settings else algorithm
    for name, value in settings.items():
        object.__setattr__(changed, name, value)
    return changed


def replaced(algorithm: Any, settings: Mapping[str, Any]) -> Any:
    """As `dataclasses.replace`, but not through the constructor, which a subclass may have replaced."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    changed = with_settings(algorithm, values)
    changed.__post_init__()
    return changed


def settings_at(algorithm: Algorithm, progress: float) -> dict[str, float]:
    """The settings that change over a run: those given as pairs, and then those that `schedule` gives."""
    values = {name: value.at(progress) for name, value in vars(algorithm).items() if isinstance(value, Points)}
    return values | dict(with_settings(algorithm, values).schedule(progress))


def algorithm_at(algorithm: Algorithm, progress: float) -> Any:
    """With each of its schedules at that point."""
    return with_settings(algorithm, settings_at(algorithm, progress))


def require_schedulable(algorithm: Algorithm) -> None:
    """Counts, such as `epochs`, decide the shapes of what is compiled."""
    hints, who = {field.name: field.type for field in dataclasses.fields(algorithm)}, type(algorithm).__name__
    for name in settings_at(algorithm, 0.0):
        if not hasattr(algorithm, name):
            raise UsageError(f"{who}.schedule gives {name!r}, which is not one of its settings.")
        if hints.get(name) in (int, int | None, bool):
            raise UsageError(f"{who}.schedule gives {name!r}, but only a setting that is a float can change.")


def warn_of_undeclared_settings(algorithm: Algorithm) -> None:
    """Without the decorator or a type, a value in a class's body is no field: it is not stored, or not even used."""
    fields = {field.name for field in dataclasses.fields(algorithm)}
    for kind in type(algorithm).__mro__:
        typed = [name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)]
        declared = typed if "__dataclass_fields__" in vars(kind) else []
        if odd := [name for name in vars(kind) if (name in fields or name in typed) and name not in declared]:
            warn(
                f"{kind.__name__}.{odd[0]} does not count as a setting. Give it a type, and decorate the class "
                "with @dataclass(frozen=True, kw_only=True)."
            )
