"""The choices that follow from a run's first rounds: whether it needs the past, and how far ahead it looks."""

import statistics
from collections.abc import Sequence

import numpy as np

from canter.choose import past
from canter.choose.games import GameWatch
from canter.choose.settings import USUAL_GAMMA
from canter.data.batch import Batch, Episode
from canter.data.group import POLICY
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.sources.experience import Experience, divide
from canter.nets.model import Model
from canter.store.run import Choice, Run

_LEAST_TRANSITIONS = 768  # Fewer than any default warm-up, so that no update is compiled for a network that is dropped.
_MEMORY = 64
_LEAST_EPISODES = 4
_MOST_TO_WAIT, _LEAST_TO_WAIT = 0.25, 20_000  # A share of the budget, and steps. A late change would unsettle a critic.
_SHORTEST_HORIZON, _USUAL_HORIZON, _LONGEST_HORIZON = 10, 100, 1000


class Probe:
    """Watches rounds until it can settle each setting that is open. It never reads a clock, so a run repeats."""

    def __init__(self) -> None:
        self._experiences: list[Experience] = []
        self._episodes: list[Episode] = []
        self._steps = self._rewarded = 0
        self._usual_reward: float | None = None
        self._game = GameWatch()

    def after_round(self, run: Run, batches: Sequence[Batch], model: Model, progress: float) -> dict[str, Choice]:
        """The choices that it can now make. `progress` is the share of the budget that has been spent."""
        choices: dict[str, Choice] = {}
        if "frames" in run._history.open:
            choices |= self._past(run, batches[0], model)
        if wanted := {"gamma", "n_steps"}.intersection(run._history.open):
            choices |= {name: one for name, one in self._horizon(run, batches, progress).items() if name in wanted}
        if "game" in run._history.open:
            choices |= self._game.after_round(run, batches)
        return choices

    def _past(self, run: Run, batch: Batch, model: Model) -> dict[str, Choice]:
        if obstacle := _why_not_measured(run, batch, model):
            return {"frames": Choice(1, f"the need for memory is not measured {obstacle}")}
        names, players = [leaf.name for leaf in model.obs.leaves], np.unique(batch.trajectory.outputs[POLICY]).tolist()
        self._experiences += [experience for _, experience in divide(batch, names, players, {})]
        if sum(experience.rows for experience in self._experiences) < _LEAST_TRANSITIONS:
            return {}
        need, self._experiences = past.need_of_past(self._experiences, model.obs.leaves, model.action.leaves), []
        if need is None:
            return {"frames": Choice(1, "the past predicts little that the present does not")}
        gain = f"{need.gain:.0%} more of {need.target} than the present does, so pass act its state"
        if need.frames is None:
            memory = Choice(_MEMORY, f"the start of an episode predicts {gain}")
            return {"memory": memory, "frames": Choice(1, "memory reaches further back")}
        return {"frames": Choice(need.frames, f"the last few observations predict {gain}")}

    def _horizon(self, run: Run, batches: Sequence[Batch], progress: float) -> dict[str, Choice]:
        self._episodes += batches[0].episodes
        for batch in batches:
            if len(rewards := batch.reward[batch.active & ~batch.trajectory.done]):
                if self._usual_reward is None:
                    self._usual_reward = float(np.median(rewards))
                self._steps += len(rewards)
                self._rewarded += int((rewards != self._usual_reward).sum())
        # Short episodes end first, so it waits until about every env has ended one.
        if len(self._episodes) < max(_LEAST_EPISODES, run.num_envs or 1):
            is_late = progress > _MOST_TO_WAIT and self._steps > _LEAST_TO_WAIT
            reason = "too few episodes have ended to go by"
            return {"gamma": Choice(USUAL_GAMMA, reason), "n_steps": Choice(1, reason)} if is_late else {}
        # Q-learning's errors add up over the horizon, where PPO's advantages reach only as far as gae_lambda lets them.
        longest = _LONGEST_HORIZON if isinstance(run.algorithm, OnPolicyAlgorithm) else _USUAL_HORIZON
        gamma = choose_gamma(self._episodes, self._rewarded / max(self._steps, 1), longest)
        if all(episode.truncated for episode in self._episodes):
            return {"gamma": gamma, "n_steps": Choice(1, "episodes end only at a time limit, and one step costs least")}
        return {
            "gamma": gamma,
            "n_steps": Choice(3, "episodes can terminate, and longer returns show the cause sooner"),
        }


def choose_gamma(episodes: Sequence[Episode], rewarded: float, longest: int = _LONGEST_HORIZON) -> Choice:
    """`rewarded` is the share of steps, before an episode's last, whose reward is not the usual one."""
    length = statistics.fmean(episode.length for episode in episodes)
    lasting = f"episodes last about {length:,.0f} steps"
    if rewarded > 0.5 and all(episode.truncated for episode in episodes):
        # Fitted, not derived: short tasks learn best on a small part of an episode, and a gait can need a whole one.
        horizon = min(max(length**2 / _LONGEST_HORIZON, _SHORTEST_HORIZON), longest)
        return Choice(_gamma(horizon), f"{lasting} and every step is rewarded, so it looks {horizon:.0f} steps ahead")
    has_outcomes = len({value for episode in episodes for value in episode.returns.values()}) > 1
    if not rewarded and has_outcomes and length > _USUAL_HORIZON and len({episode.length for episode in episodes}) == 1:
        horizon = min(length, _LONGEST_HORIZON)
        return Choice(
            _gamma(horizon), f"{lasting} and only the last is rewarded, so it looks {horizon:.0f} steps ahead"
        )
    return Choice(USUAL_GAMMA, f"{lasting}, and can end early or are seldom rewarded, so it looks 100 steps ahead")


def _gamma(horizon: float) -> float:
    return round(1 - 1 / horizon, 4)


def _why_not_measured(run: Run, batch: Batch, model: Model) -> str | None:
    if batch.group.multi_agent:
        return "with several agents"
    if model.network.encoder is not None or bool(getattr(run.algorithm, "her", 0)):
        return "with an encoder of your own, or with her"
    if model.obs.dense != model.obs.leaves or not past.is_measurable(model.obs.leaves, model.action.leaves):
        return f"for sets, or for more than {past.MOST_NUMBERS} numbers or choices"
    return None
