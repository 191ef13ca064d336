"""Runs rollouts, in the workers or in the caller, and survives the loss of a worker."""

from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, Literal, TypeAlias

from canter.collect.bookkeeper import Bookkeeper
from canter.collect.casting import Casting, roll, tell
from canter.collect.feed import Feed, Stamp
from canter.collect.ledger import episode_ends
from canter.collect.policy_actor import Binder, bind_numpy
from canter.collect.rollout import Rollout
from canter.collect.roster import DEFAULT_POLICY, RANDOM_POLICY, News, Roster
from canter.data.batch import Batch
from canter.data.timings import Timings
from canter.data.trace import Trace, join_columns
from canter.errors import UsageError
from canter.workers.crew import InProcess
from canter.workers.host import Host
from canter.workers.lockstep import Lockstep
from canter.workers.pool import RESTARTED, Pool

Place: TypeAlias = Literal["workers", "caller"]
Player: TypeAlias = Roster | Callable[..., Any] | None

_PIECE_SECONDS = 0.2


class Gatherer:
    """What `Collector` and `Trainer` share. Each call gives a batch for every group of agents."""

    def __init__(self, pool: Pool, seed: int, copy: bool = True) -> None:
        self.pool, self.groups = pool, pool.floor.groups
        self._seed, self._copy = seed, copy
        self._feeds = [Feed() for _ in pool.spans]
        self._unbooked = Feed()  # Steps of all workers, while `collect_episodes` runs.
        self._everyone = range(len(self._feeds))
        self._books = Bookkeeper(self.groups, pool.spans)
        self._timings, self._seconds = Timings(), 0.0
        self._castings = 0
        self._local: Rollout | None = None
        self._lockstep: Lockstep | None = None
        self._interrupted = False
        self.cast([None] * len(self.groups), "workers")

    def cast(self, players: Sequence[Player], place: Place, binder: Binder = bind_numpy) -> None:
        """Sets what acts for each group. Later changes to a roster reach its actors by themselves."""
        if place == "caller":
            self.settle()
        self._players, self.place, self._binder = players, place, binder
        self._rosters = [player if isinstance(player, Roster) else None for player in players]
        self._names = [p.names if isinstance(p, Roster) else [DEFAULT_POLICY if p else RANDOM_POLICY] for p in players]
        self._castings += 1
        self._take_local_timings()
        self._local, self._lockstep = None, None
        self._local_told: Stamp = ()
        # In this process and with no roster, there are no losses, leftovers or news to see to.
        self._is_bare = isinstance(self.pool.crew, InProcess) and not any(self._rosters)
        if isinstance(self.pool.crew, InProcess):
            block = self.pool.crew.host.block
            self._local = self._casting(0).rollout(block, block.frames, binder)
        elif place == "caller":
            self._lockstep = lockstep = Lockstep(self.pool)
            lockstep.refresh()
            self._local = self._casting(0).rollout(lockstep, lockstep.frames, binder)

    def collect(self, steps: int) -> list[Batch]:
        start = self._begin()
        batches = self._books.batches(self._traces(steps), self._everyone, self._names)
        self._end(start)
        return batches

    def collect_episodes(self, episodes: int) -> list[Batch]:
        """Goes one step at a time, so that no env runs past the step at which enough have ended."""
        start = self._begin()
        taken = self._unbooked
        while episodes > 0:
            taken.add(traces := self._traces(1), ())
            episodes -= int(episode_ends(traces[0], self.pool.num_envs).sum())
        batches = self._books.batches(taken.take(taken.held), self._everyone, self._names)
        self._end(start)
        return batches

    def stream(self, steps: int) -> Iterator[list[Batch]]:
        """Batches of one worker's envs each. Every worker is set going again before its batch is yielded."""
        while True:
            self.require_workers_act("stream")
            if self._local:
                yield self.collect(steps)
                continue
            start = self._begin()
            stamp = self._stamp()
            while not (full := [worker for worker in self._everyone if self._feeds[worker].has(steps, stamp)]):
                self._receive(self._ask(steps, stamp))
            batches = self._books.batches(self._feeds[full[0]].take(steps), range(full[0], full[0] + 1), self._names)
            self._ask(steps, stamp)
            self._end(start)
            yield batches

    def require_workers_act(self, feature: str) -> None:
        if self.place == "caller":
            raise UsageError(f"{feature} needs acting in the workers: None or a canter.Policy, and act_in='workers'.")

    def settle(self) -> None:
        """Waits for the rollouts under way and keeps them, so that the workers are free for other requests."""
        if self._interrupted:
            return
        self._interrupted = True
        while busy := [worker for worker, feed in enumerate(self._feeds) if feed.asked]:
            self._receive(busy)
        self._interrupted = False

    @property
    def timings(self) -> Timings:
        self._take_local_timings()
        return Timings(self._timings.seconds | {"waiting": max(self._seconds - self._timings.total, 0.0)})

    def _begin(self) -> float:
        start = perf_counter()
        if self.pool.closed:
            raise UsageError("These envs have been closed.")
        if self._interrupted:
            self._start_afresh()
        self._interrupted = True
        if self.pool.restarted:
            self._note_restarts()
        return start

    def _end(self, start: float) -> None:
        self._interrupted = False
        self._seconds += perf_counter() - start

    def _traces(self, steps: int) -> list[Trace]:
        if self._is_bare and self._local:
            return self._local.run(steps)
        stamp, feeds = self._stamp(), self._feeds
        for worker, feed in enumerate(feeds):
            # Steps left over from a stream are used only if the same policies took them.
            if feed.asked and feed.asked[0] != stamp:
                self._receive([worker])
            if feed.held and feed.stamp != stamp:
                self._skip(worker)
            feed.piece = 1
        if (
            self._local
            and not any(feed.held for feed in feeds)
            and (traces := self._run_local(self._local, steps, stamp))
        ):
            return traces
        self._fill(steps, stamp)
        return [join_columns(parts) for parts in zip(*(feed.take(steps) for feed in feeds), strict=True)]

    def _start_afresh(self) -> None:
        """After an error or Ctrl-C nobody knows how far each env got, so all begin new episodes."""
        requests = self.pool.by_worker(dict.fromkeys(range(self.pool.num_envs), (None, None)))
        self.pool.ask({worker: (Host.reset, own) for worker, own in requests.items()})
        self._feeds, self._unbooked = [Feed() for _ in self._everyone], Feed()
        for worker in self._everyone:
            self._books.cut(worker, self._names)
        self.cast(self._players, self.place, self._binder)

    def _fill(self, steps: int, stamp: Stamp) -> None:
        # Joining columns copies them anyway, so a worker's only reply can stay where it is until then.
        in_pieces = self.pool.may_restart or any(feed.asked for feed in self._feeds)
        copy = in_pieces or (len(self._feeds) == 1 and (self._copy or steps == 1))
        while (short := steps - min(feed.held for feed in self._feeds)) > 0:
            if not self._local:
                self._receive(self._ask(steps, stamp), copy)
            elif traces := self._run_local(self._local, short, stamp):
                self._divide(traces, stamp)

    def _ask(self, steps: int, stamp: Stamp) -> list[int]:
        """Sets going each idle worker that has fewer than `steps` in hand. Returns all that are busy."""
        for worker, feed in enumerate(self._feeds):
            if feed.held and feed.stamp[0] != stamp[0]:
                self._skip(worker)  # Another kind of policy records other arrays, and has other names.
            if not feed.asked and feed.held < steps:
                told = feed.told if feed.told and feed.told[0] == stamp[0] else None
                casting = None if told else self._casting(feed.lives)
                wanted = min(steps - feed.held, feed.piece if self.pool.may_restart else steps)
                self.pool.send(worker, roll, casting, self._news(told, self.pool.spans[worker]), wanted)
                feed.told, feed.asked = stamp, (stamp, perf_counter())
        return [worker for worker, feed in enumerate(self._feeds) if feed.asked]

    def _receive(self, among: list[int], copy: bool = True) -> None:
        worker, reply = self.pool.receive(among, copy=copy)
        feed = self._feeds[worker]
        if reply is not RESTARTED and feed.asked:
            (traces, timings), (stamp, asked_at) = reply, feed.asked
            feed.add(traces, stamp)
            feed.piece *= 2 if perf_counter() - asked_at < _PIECE_SECONDS and feed.piece <= traces[0].steps else 1
            self._timings.add(timings, 1 / len(self._feeds))
        feed.asked = None
        self._note_restarts()

    def _run_local(self, rollout: Rollout, steps: int, stamp: Stamp) -> list[Trace] | None:
        """The traces or, if a worker was lost, None: then the feeds have what each worker did manage."""
        if stamp != self._local_told:
            tell(rollout, self._news(self._local_told, range(self.pool.num_envs)))
            self._local_told = stamp
        traces = rollout.run(steps, self.pool.restarted.__len__)
        if not self.pool.restarted:
            return traces
        self._divide(traces, stamp)
        self._note_restarts()
        return None

    def _divide(self, traces: list[Trace], stamp: Stamp) -> None:
        for worker, (feed, span) in enumerate(zip(self._feeds, self.pool.spans, strict=True)):
            if taken := traces[0].steps - (worker in self.pool.restarted):
                parts = zip(traces, self.groups, strict=True)
                feed.add([trace.part(0, taken, group.columns(span)) for trace, group in parts], stamp)

    def _note_restarts(self) -> None:
        while self.pool.restarted:
            worker = self.pool.restarted.pop()
            feed = self._feeds[worker]
            if feed.held:
                feed.cut([slice(None)] * len(self.groups))
            elif self._unbooked.held:
                self._unbooked.cut([group.columns(self.pool.spans[worker]) for group in self.groups])
            else:
                self._books.cut(worker, self._names)
            feed.told, feed.asked, feed.piece, feed.lives = None, None, 1, feed.lives + 1
            if self._local and self._lockstep:
                self._lockstep.refresh()
                for actor in self._local.actors:
                    actor.restart(actor.frame.group.columns(self.pool.spans[worker]))

    def _skip(self, worker: int) -> None:
        if held := self._feeds[worker].held:
            self._books.skip(self._feeds[worker].take(held), worker, self._names)

    def _stamp(self) -> Stamp:
        return self._castings, *[roster.version if roster else 0 for roster in self._rosters]

    def _news(self, told: Stamp | None, envs: range) -> list[News | None]:
        versions = told[1:] if told else [-1] * len(self.groups)
        return [
            roster.news(version, group.columns(envs)) if roster and version != roster.version else None
            for roster, version, group in zip(self._rosters, versions, self.groups, strict=True)
        ]

    def _casting(self, lives: int) -> Casting:
        roles = [player.model if isinstance(player, Roster) else player for player in self._players]
        return Casting(roles, (self._seed, self._castings, lives))

    def _take_local_timings(self) -> None:
        if self._local:
            self._timings.add(self._local.take_timings())
