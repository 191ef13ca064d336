"""From a checkpoint's header, and what the user passes again or changes, to a `Run` and its `Origin`."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from canter.data.choice import Choice
from canter.envs.lookup import as_kwargs
from canter.errors import UsageError
from canter.nets.network import Encoder
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import recall_env, recall_eval_env, recall_eval_env_kwargs
from canter.store.policies import NO_BASE_POLICY, has_base_policy, read_network
from canter.store.run import Run

_NEEDS_RULE = "This run corrects a base_policy, which is code and is not stored. Pass it again (--base-policy)."


def new_run_id() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a run has come from. A new run has the defaults.

    Attributes:
        run_id: The name by which trackers know it. A branch gets a new one.
        lineage: For each trainer that has led up to it, by a random name, the step count that it reached.
        changes: The changes to its settings, each with the step count at which it was made.
        choices: The settings that canter has chosen, by name.
        unset: If it was stored before its plan was final, the settings that the user had left to canter.
    """

    run_id: str = field(default_factory=new_run_id)
    lineage: Mapping[str, int] = field(default_factory=dict)
    changes: Sequence[Mapping[str, Any]] = ()
    choices: Mapping[str, Choice] = field(default_factory=dict)
    unset: Collection[str] = ()


class StoredRun(NamedTuple):
    """A run to carry on from a checkpoint."""

    run: Run
    origin: Origin
    checkpoint: Checkpoint


def recall_run(checkpoint: Checkpoint, encoder: Encoder | None = None, **given: Any) -> Run:
    """The stored run with the `given` settings laid over it. Its algorithm is left for a trainer to recall.

    `env_kwargs` go over the stored ones. Whatever was code and is not given again raises an error when it is needed.
    """
    header = checkpoint.header
    with checkpoint.reading():
        if has_base_policy(checkpoint) != (given.get("base_policy") is not None):
            raise UsageError(_NEEDS_RULE if has_base_policy(checkpoint) else NO_BASE_POLICY)
        env, env_kwargs = recall_env(header["env"], given.pop("env", None), as_kwargs(given.pop("env_kwargs", None)))
        stored: dict[str, Any] = {
            "env": env,
            "env_kwargs": env_kwargs,
            "network": read_network(checkpoint, encoder),
            "eval_env": recall_eval_env(header["eval_env"]),
            "eval_lineup": header["eval_lineup"],
            "start_from": header["start_from"],
            "matchmaker": _missing_matchmaker if header["has_matchmaker"] else None,
        }
        if not given.keys() & {"total_steps", "total_time"}:  # A new budget replaces the old, of whichever kind.
            stored |= {"total_steps": header["total_steps"], "total_time": header["total_time"]}
        # Keywords that went over those of the training env do not suit a new eval_env.
        if "eval_env_kwargs" not in given and (header["eval_env"] or "eval_env" not in given):
            stored["eval_env_kwargs"] = recall_eval_env_kwargs(header["eval_env_kwargs"])
        return Run(**header["settings"] | stored | given)


def recall_origin(checkpoint: Checkpoint) -> Origin:
    header = checkpoint.header
    with checkpoint.reading():
        return Origin(
            run_id=header["run_id"],
            lineage={str(trainer): int(steps) for trainer, steps in header["lineage"].items()},
            changes=list(header["changes"]),
            choices={name: Choice(**choice) for name, choice in header["choices"].items()},
            unset=list(map(str, header["unset"])),
        )


def _missing_matchmaker(*_: Any) -> Any:
    """Stands in so that the run can be evaluated and saved, but not trained with other pairings than it had."""
    raise UsageError("This run used a matchmaker. To train on, pass it to load again as matchmaker=.")
