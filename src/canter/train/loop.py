"""The one training loop: collect, learn, then evaluate, log and save as they fall due."""

import logging
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from canter.data.batch import Batch
from canter.diagnose.watch import Watch
from canter.store.checkpoint import BEST, LATEST
from canter.train.evaluation import Evaluation, returns_by_policy
from canter.train.guards import require_finite
from canter.train.interrupts import uninterrupted
from canter.train.progress import Progress, mean
from canter.train.run import Run

log = logging.getLogger("canter")

Metrics = dict[str, dict[str, float]]


class Loop:
    """Lasts as long as its run, since a rollout collected ahead and the watch's history outlast a call of `train`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ahead: list[Batch] | None = None
        self._watch = Watch(run.pool)

    def rounds(self, count: int) -> Iterator[Progress]:
        run, counters = self._run, self._run.counters
        target = counters.steps + count * run.round_steps
        first = before = run.all_timings()
        clock = perf_counter()
        while counters.steps < target:
            batches, metrics = self._round(is_last=counters.steps + run.round_steps >= target)
            evaluation = self._evaluate() if self._is_due(run.settings.eval_every) else None
            with run.timings.measure("logging"):
                now, timings = perf_counter(), run.all_timings()
                counters.seconds += now - clock
                compiles = sum(population.compiled.compiles for population in run.league.populations)
                progress = Progress(
                    steps=counters.steps,
                    target_steps=target,
                    rounds=counters.rounds,
                    seconds=counters.seconds,
                    steps_per_second=run.round_steps / (now - clock),
                    episodes=batches[0].episodes,
                    mean_return=counters.mean_return,
                    mean_length=counters.mean_length,
                    metrics=_mean_over_policies(metrics),
                    by_policy=self._by_policy(batches, metrics),
                    time_shares=timings.since(first).shares,
                    evaluation=evaluation,
                    findings=self._watch.after_round(batches, timings.since(before), compiles),
                )
                for finding in progress.findings:
                    log.warning("%s", finding)
                if run.logbook:
                    run.logbook.record(progress, counters, timings.since(before), len(run.league) > 1)
                    self._checkpoint(evaluation)
                clock, before = now, timings
            yield progress

    def _round(self, is_last: bool) -> tuple[list[Batch], Metrics]:
        run = self._run
        batches, self._ahead = self._ahead or self._collect(), None
        try:
            for batch, population in zip(batches, run.league.populations, strict=True):
                fields = [leaf.name for leaf in population.model.obs.leaves]
                require_finite(batch, fields, run.counters.steps // run.pool.num_envs)
            if not run.settings.overlap or is_last:
                with uninterrupted():
                    return batches, self._learn(batches)
            # The learner takes the other thread, so that this one can supervise the workers and hear Ctrl-C.
            run.league.prepare_round(run.matchmaking)
            with ThreadPoolExecutor(1) as thread:
                learning = thread.submit(self._learn, batches)
                self._ahead = run.gatherer.collect(run.algorithm.rollout_steps)
            return batches, learning.result()
        except BaseException:
            for name in run.league:
                run.league.member(name).note_gap()
            raise

    def _collect(self) -> list[Batch]:
        run = self._run
        with run.timings.measure("acting"):
            run.league.prepare_round(run.matchmaking)
        return run.gatherer.collect(run.algorithm.rollout_steps)

    def _learn(self, batches: list[Batch]) -> Metrics:
        run = self._run
        with run.timings.measure("learning"):
            metrics = run.league.learn(batches)
            run.counters.count(run.round_steps, batches)
            run.league.progress = run.progress
        return metrics

    def _by_policy(self, batches: list[Batch], metrics: Metrics) -> Metrics:
        recent, ended = self._run.league.recent_returns, returns_by_policy(batches[0].episodes)
        for name in ended.keys() & recent.keys():
            recent[name].extend(ended[name])
        played = [name for name in recent if name in metrics or name in ended]
        return {name: {"mean_return": mean(recent[name]), **metrics.get(name, {})} for name in played}

    def _evaluate(self) -> Evaluation:
        with self._run.timings.measure("evaluating"):
            return self._run.evaluate(self._run.settings.eval_episodes)

    def _checkpoint(self, evaluation: Evaluation | None) -> None:
        is_due = self._is_due(self._run.settings.checkpoint_every)
        # The latest goes with a new best, so that a resumed run knows of it and does not replace it with worse.
        if ((is_due or evaluation) and self._keep_if_best(evaluation)) or is_due:
            self._save(LATEST)

    def finish(self) -> None:
        """At the end of `train`, however early."""
        self._keep_if_best(None)
        self._save(LATEST)

    def _keep_if_best(self, evaluation: Evaluation | None) -> bool:
        counters = self._run.counters
        score = evaluation.mean if evaluation else math.nan if self._run.settings.eval_every else counters.mean_return
        if not math.isfinite(score) or (counters.best_return is not None and score <= counters.best_return):
            return False
        counters.best_return = score
        self._save(BEST)
        return True

    def _save(self, name: str) -> None:
        if logbook := self._run.logbook:
            with uninterrupted():
                self._run.save(logbook.folder.path / name)

    def _is_due(self, every: int | None) -> bool:
        steps = self._run.counters.steps
        return every is not None and steps // every > (steps - self._run.round_steps) // every


def _mean_over_policies(metrics: Metrics) -> dict[str, float]:
    reported = [own for own in metrics.values() if own]
    return {name: mean(own[name] for own in reported) for name in (reported[0] if reported else ())}
