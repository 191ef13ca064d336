"""The interface of an algorithm that learns from logs alone."""

from dataclasses import dataclass, field
from typing import ClassVar

from canter.data.choice import Choice
from canter.learn.interface.facts import Facts
from canter.learn.interface.off_policy import OffPolicyAlgorithm
from canter.nets.actions.head import Kind


@dataclass(frozen=True, kw_only=True)
class OfflineAlgorithm(OffPolicyAlgorithm):
    """An off-policy algorithm whose replay is the demonstrations. Its run counts gradient steps as its steps."""

    rollout_steps: int = 250
    """Gradient steps in a round."""
    minibatch_size: int = 256
    """Transitions in each gradient step."""
    gamma: float = 0.99
    """The discount."""
    buffer_size: int = field(default=1, init=False, repr=False)
    warmup_steps: int | None = field(default=0, init=False, repr=False)
    updates: int | None = field(default=None, init=False, repr=False)
    recency: float | None = field(default=None, init=False, repr=False)
    her: int = field(default=0, init=False, repr=False)

    policy_kind: ClassVar[Kind] = "stochastic"
    needs_rewards: ClassVar[bool] = True

    def defaults(self, facts: Facts) -> dict[str, Choice]:
        return super().defaults(facts) | {"learning_rate": self.falling_rate(1e-3)}
