"""Who acts for each group, in a form that can be sent to wherever the rollout runs."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from canter.collect.actor import Actor
from canter.collect.callable_actor import CallableActor
from canter.collect.policy_actor import Binder, PolicyActor, bind_numpy
from canter.collect.random_actor import RandomActor
from canter.collect.rollout import Rollout, Steppable
from canter.collect.roster import News
from canter.data.trace import Trace
from canter.envs.frame import Frame
from canter.nets.model import Model
from canter.workers.host import Host

Role: TypeAlias = Model | Callable[..., Any] | None
"""Policies of this model, this function, or random actions."""


class Casting(NamedTuple):
    """A role for each group, and the seed of all their draws."""

    roles: Sequence[Role]
    entropy: tuple[int, ...]
    deterministic: bool = False

    def rollout(self, block: Steppable, frames: Sequence[Frame], binder: Binder = bind_numpy) -> Rollout:
        actors: list[Actor] = []
        for group, (role, frame) in enumerate(zip(self.roles, frames, strict=True)):
            entropy = (*self.entropy, group)
            if isinstance(role, Model):
                actors.append(PolicyActor(frame, role, entropy, self.deterministic, binder))
            else:
                actors.append(CallableActor(frame, role) if role else RandomActor(frame, entropy))
        return Rollout(block, actors)


def tell(rollout: Rollout, news: Sequence[News | None]) -> None:
    for actor, own in zip(rollout.actors, news, strict=True):
        if own and isinstance(actor, PolicyActor):
            actor.hear(own)


def roll(
    host: Host, casting: Casting | None, news: Sequence[News | None], steps: int
) -> tuple[list[Trace], dict[str, float]]:
    """A worker's side of collecting. Without a new `casting`, the last one's actors go on."""
    if casting:
        host.resident["rollout"] = casting.rollout(host.block, host.block.frames)
    rollout: Rollout = host.resident["rollout"]
    tell(rollout, news)
    return rollout.run(steps), rollout.take_timings()
