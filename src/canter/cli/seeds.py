"""Which run of `canter train --seeds` is the best."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.collect.reuse import reusable
from canter.machine import usable_cores
from canter.score.evaluator import Evaluator
from canter.score.objective import objective_for
from canter.score.players import Players
from canter.store.policies import checkpoint_with
from canter.store.run import Purpose, Run


def best_seed(run: Run, results: Mapping[Path, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the folder of the `best`, and with constraints those `within_constraints`, among which it is chosen.

    Each run was reported on episodes of its own seed, and perhaps on held-out data. So to choose, all play the same
    further episodes, where a run chooses its own best policy.
    """
    kept = [
        out for out, result in results.items() if all(one["holds"] for one in result.get("constraints", {}).values())
    ]
    found: dict[str, Any] = {"within_constraints": list(map(str, kept))} if run.constraints else {}
    if len(kept) < 2:
        return found | {"best": str(kept[0]) if kept else None}
    if not run.eval_every and run.env is not None:
        run = dataclasses.replace(run, eval_env=None, eval_env_kwargs={})
    objective, standings = objective_for(run), {}
    workers = run.workers if isinstance(run.workers, int) else usable_cores()
    with contextlib.closing(Evaluator(run, min(workers, run.episodes_to_score), reusable())) as evaluator:
        for out in kept:
            players = Players.stored(checkpoint_with(out, run.eval_lineup.values(), False), run.eval_lineup)
            evaluation = objective.evaluate(evaluator, players, run.episodes_to_score, purpose=Purpose.CONFIRMING)
            standings[str(out)] = objective.score(evaluation, {}).standing
    ranked = [out for out, standing in standings.items() if not math.isnan(standing.value)]
    return found | {"best": max(ranked, key=standings.__getitem__, default=None)}
