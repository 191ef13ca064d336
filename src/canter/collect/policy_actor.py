"""Networks as the actor: one policy, or a population with a policy for each column."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from canter.collect.actor import Actor
from canter.collect.random_actor import RandomActor
from canter.collect.roster import RANDOM, News
from canter.collect.stack import Fields, Stack
from canter.data.group import LOG_PROB, MASK, MEMORY, POLICY, SAMPLE, STATUS
from canter.data.ragged import Array
from canter.envs.frame import OPENING, Frame
from canter.nets import kernel
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY

_PATIENCE = 8

Binder = Callable[[Model, Fields], Forward]


def bind_numpy(model: Model, params: Fields) -> Forward:
    return model.bind(NUMPY, params)


class PolicyActor(Actor):
    """A step runs the network and picks actions, and no more. Samples and their probabilities wait for `finish`."""

    _constant: Array
    _kernel: kernel.Kernel | None
    _native: Callable[[int], None] | None
    _teamed: Array | None
    _steps_as_teamed: int

    def __init__(
        self, frame: Frame, model: Model, entropy: Sequence[int], deterministic: bool, binder: Binder = bind_numpy
    ) -> None:
        super().__init__(frame)
        self._head, self._choose, self._stack = model.head, model.head.chooser(), Stack(model)
        self._bind, self._deterministic = partial(binder, model), deterministic
        if model.memory_size:
            self.inputs[MEMORY] = np.zeros((self.columns, model.memory_size), np.float32)
        self._masked, self._take_turns = MASK in frame.inputs, frame.group.take_turns
        self._all_act = not self._take_turns and binder is bind_numpy
        names = [leaf.name for leaf in model.obs.leaves] + [MASK] * self._masked
        self._cells = {name: frame.inputs[name] for name in names} | self.inputs
        self._model, self._fits_kernel = model, binder is bind_numpy and not self._masked and kernel.serves(model)
        self._action_name = model.action.leaves[0].name
        self._seats = self._wanted = np.zeros(0, np.int32)
        self._removed: set[int] = set()
        self._was_ready: Array = np.zeros(self.columns, bool)
        self._rng = np.random.default_rng([*entropy, self.frame.envs.start])
        self._entropy = [*entropy, 1]
        self._random: RandomActor | None = None

    def hear(self, news: News) -> None:
        for number, flat in news.params.items():
            self._stack.put(number, flat)
        self._wanted = news.seats
        if not len(self._seats):
            self._seats = news.seats.copy()
        # A removed policy finishes its open episodes.
        self._removed.update(news.removed)
        for number in self._removed - set(self._seats.tolist()):
            self._stack.drop(number)
            self._removed.remove(number)
        self._arrange()

    def restart(self, columns: slice) -> None:
        super().restart(columns)
        if len(self._seats):
            self._seats[columns] = self._wanted[columns]
            self._arrange()

    def begin(self, steps: int) -> None:
        shape, head = (steps, self.columns), self._head
        self._noise = (
            np.zeros((*shape, head.noises), np.float32) if self._deterministic else head.noise(self._rng, shape)
        )
        self._outs = np.zeros((*shape, head.outputs), np.float32)
        self._constants = np.zeros((*shape, head.constants), np.float32)
        self._chosen = {
            leaf.name: np.zeros((*shape, *leaf.shape), leaf.dtype) for leaf in self.frame.group.action.leaves
        }
        self._policies = np.empty(shape, np.int32)
        self._policies[:], self._constants[:] = self._seats, self._constant
        if self._random is None and RANDOM in self._wanted:
            self._random = RandomActor(self.frame, self._entropy)
        if self._random:
            self._random.begin(steps)
        self._choices = self._chosen[self._action_name] if head.is_argmax and not self._random else None
        self._native = None

    def act(self, t: int) -> dict[str, Array]:
        if self._seats_to_change:
            self._change_seats(t)
        if self._masked:
            self.require_legal(self._head)
        if self._kernel:
            if self._native is None:
                self._native = self._kernel.stepper(self._players, self._cells, self._outs, self._noise, self._choices)
            if self._take_turns:
                self._players[:] = np.where(self.frame.ready(), self._places, -1)
            self._native(t)
            if self._choices is not None:  # No copy is needed: each env gets a scalar.
                return {self._action_name: self._choices[t]}
            out = self._outs[t]
        elif self._everyone:
            out, memory = self._everyone(self.frame.pack(self._cells))
            self._outs[t] = out
            if memory is not None:
                self.inputs[MEMORY][:] = memory
        else:
            out = self._act_in_teams(self._outs[t])
        actions = self._choose(out, self._constant, self._noise[t])
        if self._random:
            for name, action in self._random.act(t).items():
                actions[name][self._seats == RANDOM] = action[self._seats == RANDOM]
        for name, action in actions.items():
            self._chosen[name][t] = action
        return actions

    def finish(self) -> dict[str, Array]:
        head, outputs = self._head, self._chosen | {POLICY: self._policies}
        # NumPy reduces a short last axis many times faster when that axis is outermost in memory.
        outs = np.asfortranarray(self._outs) if head.outputs < 16 else self._outs
        with np.errstate(all="ignore"):  # A NaN observation is for the learner to report, with its env and step.
            outputs[SAMPLE] = sample = head.sample(self._outs, self._constants, self._noise)
            if head.is_stochastic:
                log_prob = head.log_prob(np, outs, self._constants, np.asfortranarray(sample))
                outputs[LOG_PROB] = np.ascontiguousarray(log_prob, np.float32)
        return outputs

    def _act_in_teams(self, outs: Array) -> Array:
        self._follow_the_living(ready := self.frame.ready())
        for columns, forward in self._teams:
            acting = ready[columns]
            if not np.count_nonzero(acting):
                continue
            if columns.ndim == 1:  # A stacked team keeps its shape, and works out some actions that are not needed.
                columns, acting = columns[acting], acting[acting]
            outs[columns], memory = forward(
                self.frame.pack({name: cells[columns] for name, cells in self._cells.items()})
            )
            if memory is not None:
                self.inputs[MEMORY][columns[acting]] = memory[acting]
        return outs

    def _follow_the_living(self, ready: Array) -> None:
        """Stacked teams act for all their columns, so they are formed anew once most of those have died."""
        self._steps_as_teamed += 1
        if self._teamed is not None and np.count_nonzero(ready > self._teamed):
            self._teams, self._teamed = self._all_teams, None
        teamed = self.columns if self._teamed is None else np.count_nonzero(self._teamed)
        is_due = self._steps_as_teamed > _PATIENCE and teamed > _PATIENCE and 3 * np.count_nonzero(ready) < teamed
        # Not in a game of turns, where those who act now did not act before and will not act next.
        if is_due and not np.count_nonzero(ready > self._was_ready):
            self._teams = self._stack.teams(np.where(ready, self._seats, RANDOM), self._bind, all_act=False)
            self._teamed, self._steps_as_teamed = ready, 0
        self._was_ready = ready

    def _change_seats(self, t: int) -> None:
        frame = self.frame
        opening = (frame.inputs[STATUS] & OPENING).nonzero()[0] if self._take_turns else frame.ended
        if len(opening) and (self._seats[opening] != self._wanted[opening]).any():
            self._seats[opening] = self._wanted[opening]
            self._arrange()
            self._policies[t:], self._constants[t:] = self._seats, self._constant

    def _arrange(self) -> None:
        self._constant = self._stack.constants(self._seats)
        self._seats_to_change = bool((self._seats != self._wanted).any())
        self._kernel = self._native = None
        if self._fits_kernel and (self._seats != RANDOM).any():
            seated, self._places = self._stack.seated(self._seats)
            self._kernel, self._players = kernel.Kernel(self._model, seated), self._places.copy()
            return
        self._teams = self._all_teams = self._stack.teams(self._seats, self._bind, self._all_act)
        self._teamed = None
        self._steps_as_teamed = 0
        alone = len(self._teams) == 1 and self._teams[0][0].shape == (self.columns,) and not self._take_turns
        self._everyone = self._teams[0][1] if alone else None
