"""Behaviour cloning (Pomerleau, 1991)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from canter.learn.interface.off_policy import Transitions
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.trainable import Loss, Trainable


@dataclass(frozen=True, kw_only=True)
class BC(OfflineAlgorithm):
    """Behaviour cloning: learns to take the actions in a log, for any kind of action. It needs no env or rewards."""

    needs_rewards: ClassVar[bool] = False

    def networks(self) -> dict[str, Trainable]:
        return {"actor": Trainable("actor", self.loss)}

    def loss(self, nets: Any, batch: Transitions) -> Loss:
        loss = nets.actor.imitation_loss(batch.obs, batch.action).mean()
        return loss, {"loss": loss}
