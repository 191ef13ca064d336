"""The decisions that come before the first rollout: the pool, and where to act."""

from collections.abc import Sequence

from canter.collect.gatherer import Place, Player
from canter.collect.roster import Roster
from canter.data.spaces import same_form
from canter.envs.block import Description
from canter.envs.build import Factory
from canter.envs.frame import Plan
from canter.errors import UsageError, require_choice
from canter.nets.head import require_dense_actions
from canter.workers.pool import Pool, Workers

_HEAVY_MULTIPLICATIONS = 2_000_000


def open_pool(
    factories: Sequence[Factory],
    seeds: Sequence[int],
    *,
    workers: Workers,
    masks: bool,
    info_keys: Sequence[str] = (),
    timeout: float | None = None,
    restarts: int = 0,
) -> Pool:
    """Envs that have been reset with `seeds`, ready for rollouts."""
    if isinstance(info_keys, str):
        raise UsageError(f"info_keys must be a list of keys, as in [{info_keys!r}].")
    plan = Plan(info_keys=tuple(info_keys), masks=masks, pulse=timeout is not None)
    return Pool(factories, plan, workers=workers, seeds=seeds, timeout=timeout, restarts=restarts, check=_require_alike)


def _require_alike(descriptions: list[Description]) -> None:
    first = descriptions[0].groups
    for group in first:
        require_dense_actions(group.action)
    for index, (groups, _, _) in enumerate(descriptions):
        if [group.agents for group in groups] != [group.agents for group in first]:
            raise UsageError(f"env {index} has other agents than env 0, or groups them by other spaces.")
        for ours, theirs in zip(first, groups, strict=True):
            if not same_form(ours.obs.space, theirs.obs.space):
                raise UsageError(f"env {index} observes {theirs.obs.space}, but env 0 observes {ours.obs.space}.")
            if ours.action.space != theirs.action.space:
                raise UsageError(
                    f"env {index} takes actions {theirs.action.space}, but env 0 takes {ours.action.space}."
                )
            if ours.mask_source != theirs.mask_source:
                raise UsageError(f"env {index} and env 0 differ in whether they give an action mask. Pass masks=False.")


def choose_place(players: Sequence[Player], act_in: Place | None, pool: Pool) -> Place:
    """`act_in` if it is given. Otherwise the workers, unless a function acts or a network is too heavy for them.

    The rule looks only at sizes, never at a clock, so that a run repeats.
    """
    require_choice("act_in", act_in, (None, "workers", "caller"))
    has_function = any(player is not None and not isinstance(player, Roster) for player in players)
    if has_function and act_in == "workers":
        raise UsageError("Only None or a canter.Policy can act in the workers. Any other callable acts in the caller.")
    if not pool.shares_memory:
        if has_function or act_in == "caller":
            raise UsageError(
                "Workers on Ray must act by themselves: use None or a canter.Policy, and not act_in='caller'."
            )
        return "workers"
    is_heavy = any(isinstance(p, Roster) and p.model.multiplications > _HEAVY_MULTIPLICATIONS for p in players)
    return act_in or ("caller" if has_function or is_heavy else "workers")
