"""The best policy of a run so far, and what has been measured of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from canter.data.outcomes import Outcome
from canter.policy import Policy
from canter.score.objective import Score
from canter.score.players import Players
from canter.store.checkpoint import Checkpoint, Snapshot, to_plain
from canter.store.env_record import same_env, same_kwargs
from canter.store.header import Record
from canter.store.policies import read_model, read_outcomes, read_player
from canter.train import state
from canter.train.clock import Clock
from canter.train.history import RecentEpisodes
from canter.train.policies import PolicyMap


class Candidate(NamedTuple):
    """The policies that learn, as they were at a step count.

    Attributes:
        snapshot: The run as it was then, without its replay buffer.
        score: None until it has been evaluated on the task as that now is.
    """

    steps: int
    policies: Mapping[str, Policy]
    snapshot: Snapshot
    score: Score | None = None


class Best:
    """Holds one earlier version of the policies, which the next evaluation compares with the present one.

    Attributes:
        candidate: That version.
        is_chosen: Whether it has won an evaluation, and so is the best. Otherwise the last weights are.
    """

    def __init__(
        self, policies: PolicyMap, clock: Clock, history: RecentEpisodes, snapshot: Callable[[], Snapshot]
    ) -> None:
        self._policies, self._clock, self._history, self._snapshot = policies, clock, history, snapshot
        self.candidate: Candidate | None = None
        self.is_chosen = False
        self._outcomes: dict[int, dict[str, Outcome]] = {}

    def recall(self, stored: Checkpoint, record: Record) -> None:
        """Takes the best of a stored run, unless the env or the way of scoring has changed."""
        with stored.reading():
            if not _same_task(stored.header, record):
                return
            self._outcomes = {stored.steps: read_outcomes(stored)}
        if record["settings"]["eval_every"] == 0 or not (best := stored.best()):
            return
        with best.reading():
            if not _same_task(best.header, record):
                return
            ours = self._policies.models
            theirs = [read_model(best, number, model.network.encoder) for number, model in enumerate(ours)]
            models = [one if one.same_as(other) else other for one, other in zip(ours, theirs, strict=True)]
            names = [entry["name"] for entry in best.header["policies"] if entry["frozen_at"] is None]
            policies = {name: read_player(best, name, models.__getitem__) for name in names}
            self.candidate = Candidate(best.steps, policies, state.copy_without_replay(best, self._policies))
            self.is_chosen, self._outcomes[best.steps] = True, read_outcomes(best)

    def take_over(self, earlier: "Best") -> None:
        if earlier.candidate:
            self.candidate, self.is_chosen = earlier.candidate, earlier.is_chosen

    @property
    def chosen(self) -> Candidate | None:
        return self.candidate if self.is_chosen else None

    @property
    def steps(self) -> int:
        return self.chosen.steps if self.chosen else self._clock.steps

    def nominate(self) -> None:
        """Makes the present policies a candidate with no score, unless there already is one."""
        self.candidate = self.candidate or self._present(None)

    def choose_unscored(self) -> None:
        """Makes the present policies the best, until an evaluation shows that later ones are better."""
        self.candidate, self.is_chosen = self._present(None), True

    def choose_present(self, score: Score) -> None:
        self._outcomes = {self._clock.steps: score.evaluation.constraints}
        self.candidate, self.is_chosen = self._present(score), True

    def choose_candidate(self, score: Score) -> None:
        """The candidate has been evaluated again, and is the best."""
        assert self.candidate is not None
        self.candidate, self.is_chosen = self.candidate._replace(score=score), True
        self._outcomes.setdefault(self.candidate.steps, score.evaluation.constraints)

    def unchoose(self) -> None:
        """The task has changed, so the candidate must win again before it is the best."""
        self.candidate, self.is_chosen = self.candidate and self.candidate._replace(score=None), False
        self._outcomes = {}

    def _present(self, score: Score | None) -> Candidate:
        policies = {name: self._policies[name] for name in self._policies.learners}
        return Candidate(self._clock.steps, policies, self._snapshot(), score)

    def players(self, candidate: Candidate | None) -> Players:
        """The candidate's policies, and the other players as they now are. For None, all as they now are."""
        players = self._policies.players()
        if candidate is None:
            return players
        return players._replace(
            named=lambda name: candidate.policies[name] if name in candidate.policies else self._policies[name],
            deterministic=all(policy.deterministic for policy in candidate.policies.values()),
        )

    def outcomes(self, steps: int) -> dict[str, Outcome]:
        """What is known of how the policy of that step count keeps the constraints.

        Training's episodes were played by earlier weights, and with exploration, so they never show a limit as kept.
        """
        if steps in self._outcomes:
            return dict(self._outcomes[steps])
        return {text: outcome.unconfirmed() for text, outcome in self._history.outcomes().items()}

    def set_outcomes(self, outcomes: Mapping[str, Outcome]) -> None:
        """Records how the best policy has done on episodes that did not choose it."""
        self._outcomes = {self.steps: dict(outcomes)}


def _same_task(stored: Record, now: Record) -> bool:
    """Whether the two runs choose their best policies on the same env, and by the same measure."""

    def task(record: Record) -> tuple[Any, Any, Any]:
        settings = record["settings"]
        rules = [settings["best_by"], settings["minimize"], settings["constraints"], bool(settings["self_play"])]
        rules = to_plain([*rules, record["eval_lineup"]])
        if settings["eval_every"]:
            return record["eval_env"] or record["env"], record["eval_env_kwargs"], rules
        return record["env"], {}, rules

    (env, kwargs, rules), (other_env, other_kwargs, other_rules) = task(stored), task(now)
    return bool(rules == other_rules) and same_env(env, other_env) and same_kwargs(kwargs, other_kwargs)
