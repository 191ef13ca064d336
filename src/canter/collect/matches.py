"""Whole episodes, each from a seed of its own, as evaluation needs them. This runs in a worker."""

from collections.abc import Callable, Sequence
from typing import Any

from canter.collect.casting import Casting, tell
from canter.collect.ledger import Ledger, Names
from canter.collect.roster import News
from canter.data.batch import Episode
from canter.workers.host import Host

_STEPS_AT_ONCE = 256


def play(
    host: Host,
    casting: Casting,
    news: Sequence[News | None],
    names: Names,
    seeds: Sequence[dict[int, int]],
    max_steps: int,
    watch: Callable[[Any], None] | None,
) -> list[tuple[int, Episode, bool]]:
    """For each wave in `seeds`, one episode in each place that it names: its seed, itself, and whether it ended.

    `watch` is given the first env before each step of the first wave.
    """
    block, played = host.block, []
    places = range(len(block.envs))
    for wave in seeds:
        block.reset({at: (wave.get(at), None) for at in places})
        rollout = casting._replace(entropy=tuple(wave.values())).rollout(block, block.frames)
        tell(rollout, news)
        ledger = Ledger([frame.group for frame in block.frames], len(places))
        waiting, steps = dict(wave), 0
        while waiting and steps < max_steps:
            if watch:
                watch(block.envs[0])
            traces = rollout.run(1 if watch else min(_STEPS_AT_ONCE, max_steps - steps), stop=lambda: True)
            steps += traces[0].steps
            played += [(waiting.pop(e.env), e, True) for e in ledger.add(traces, places, names) if e.env in waiting]
        played += [(waiting[e.env], e, False) for e in ledger.cut(places, names) if e.env in waiting]
        watch = None
    return played
