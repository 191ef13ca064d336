"""From a checkpoint's header, and what the user passes again or changes, to a `Run`."""

from typing import Any

from canter.envs.lookup import as_kwargs
from canter.errors import UsageError
from canter.nets.network import Encoder
from canter.store.checkpoint import Checkpoint
from canter.store.env_record import recall_env, recall_eval_env, recall_eval_env_kwargs
from canter.store.policies import read_network
from canter.store.run import Choice, History, Run

_BUDGET = "total_steps", "total_time"


def recall_run(checkpoint: Checkpoint, encoder: Encoder | None = None, **given: Any) -> Run:
    """The stored run with the `given` settings laid over it. Its algorithm is left for a trainer to recall.

    `env_kwargs` go over the stored ones. Whatever was code and is not given again raises an error when it is needed.
    """
    header = checkpoint.header
    with checkpoint.reading():
        env, env_kwargs = recall_env(header["env"], given.pop("env", None), as_kwargs(given.pop("env_kwargs", None)))
        stored = {
            "env": env,
            "env_kwargs": env_kwargs,
            "network": read_network(checkpoint, encoder),
            "eval_env": recall_eval_env(header["eval_env"]),
            "eval_lineup": header["eval_lineup"],
            "start_from": header["start_from"],
            "matchmaker": _missing_matchmaker if header["has_matchmaker"] else None,
        }
        if not given.keys() & set(_BUDGET):  # A new budget replaces the old, of whichever kind that was.
            stored |= {name: header[name] for name in _BUDGET}
        # Keywords that went over those of the training env do not suit a new eval_env.
        if "eval_env_kwargs" not in given and (header["eval_env"] or "eval_env" not in given):
            stored["eval_env_kwargs"] = recall_eval_env_kwargs(header["eval_env_kwargs"])
        lineage = {str(trainer): int(steps) for trainer, steps in header["lineage"].items()}
        history = History(
            run_id=header["run_id"],
            lineage=lineage,
            changes=list(header["changes"]),
            choices={name: Choice(**choice) for name, choice in header["choices"].items()},
            open=list(header["open"]),
            checkpoint=checkpoint,
        )
        return Run(**header["settings"] | stored | given, _history=history)


def _missing_matchmaker(*_: Any) -> Any:
    """Stands in so that the run can be evaluated and saved, but not trained with other pairings than it had."""
    raise UsageError("This run used a matchmaker. To train on, pass it to load again as matchmaker=.")
