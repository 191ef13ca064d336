"""Networks as the actor: one policy, or a population with a policy for each column."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from canter.collect.actors import Actor, Extras, RandomActor
from canter.collect.colored_noise import ColoredNoise
from canter.collect.fixed_players import Player, player_of
from canter.collect.weights import RANDOM, WeightStack, WeightUpdate
from canter.data.group import LOG_PROB, MASK, MEMORY, POLICY, SAMPLE, STATUS
from canter.data.ragged import Array
from canter.envs.buffers import OPENING, StepBuffers
from canter.nets import kernel
from canter.nets.actions.head import Head
from canter.nets.model import Forward, Model
from canter.nets.ops import NUMPY, Params

_LEAST_TO_NARROW = 8

Binder = Callable[[Model, Params], Forward]


def bind_numpy(model: Model, params: Params) -> Forward:
    return model.bind(NUMPY, params)


def _extras(head: Head, outs: Array, constants: Array, noise: Array, steps: slice) -> dict[str, Array]:
    outs, constants = outs[steps], constants[steps]
    with np.errstate(all="ignore"):  # A NaN observation is for the learner to report, with its env and step.
        sample = head.sample(outs, constants, noise[steps])
        if not head.is_stochastic:
            return {SAMPLE: sample}
        # NumPy reduces a short last axis many times faster when that axis is outermost in memory.
        log_prob = head.log_prob(
            np, np.asfortranarray(outs) if head.outputs < 16 else outs, constants, np.asfortranarray(sample)
        )
    return {SAMPLE: sample, LOG_PROB: np.ascontiguousarray(log_prob, np.float32)}


class PolicyActor(Actor):
    """Acts with networks. A step only runs them and picks actions: samples and probabilities are worked out later."""

    _constant: Array
    _kernel: kernel.Kernel | None
    _native: Callable[[int], None] | None
    _served: Array | None
    _steps_since_narrowing: int

    def __init__(
        self,
        buffers: StepBuffers,
        model: Model,
        entropy: Sequence[int],
        deterministic: bool,
        binder: Binder = bind_numpy,
        noise_beta: float = 0.0,
    ) -> None:
        super().__init__(buffers)
        self._head, self._stack = model.head, WeightStack(model)
        self._bind, self._deterministic = partial(binder, model), deterministic
        if model.memory_size:
            self.inputs[MEMORY] = np.zeros((self.columns, model.memory_size), np.float32)
        self._masked, self._multi_agent = MASK in buffers.inputs, buffers.group.multi_agent
        self._all_act = not self._multi_agent and binder is bind_numpy
        names = [leaf.name for leaf in model.obs.leaves]
        if self._masked:
            names.append(MASK)
        self._cells = {name: buffers.inputs[name] for name in names} | self.inputs
        self._choose = model.chooser(self._cells)
        self._model, self._fits_kernel = model, binder is bind_numpy and not self._masked and kernel.serves(model)
        self._action_name = model.action.leaves[0].name
        self._policy_ids = self._next_policy_ids = np.zeros(0, np.int32)
        self._removed: set[int] = set()
        self._fixed_players: dict[int, Player] = {}
        self._was_ready: Array = np.zeros(self.columns, bool)
        self._rng = np.random.default_rng([*entropy, self.buffers.envs.start])
        self._entropy = [*entropy, 1]
        self._random: RandomActor | None = None
        self._spare_noise: Array = np.zeros((0, self.columns, self._head.noises), np.float32)
        shape = self.columns, len(self._head.normals)
        self._colored = ColoredNoise(noise_beta, self._rng, shape) if noise_beta and shape[1] else None

    def set_weights(self, update: WeightUpdate) -> None:
        for policy_id, flat in update.weights.items():
            if flat.dtype == np.uint8:
                entropy = [*self._entropy, self.buffers.envs.start, policy_id]
                self._fixed_players[policy_id] = player_of(flat, self.buffers, entropy)
            else:
                self._stack.put(policy_id, flat)
        self._removed.update(update.removed)
        if update.policy_ids is None:
            return
        self._next_policy_ids = update.policy_ids
        if not len(self._policy_ids):
            self._policy_ids = update.policy_ids.copy()
        for policy_id in self._removed - set(self._policy_ids.tolist()):  # The others finish their open episodes.
            self._stack.drop(policy_id)
            self._fixed_players.pop(policy_id, None)
            self._removed.remove(policy_id)
        self._bind_policies()

    def restart(self, columns: slice) -> None:
        super().restart(columns)
        for player in self._fixed_players.values():
            player.restart(columns)
        if len(self._policy_ids):
            self._policy_ids[columns] = self._next_policy_ids[columns]
            self._bind_policies()

    def begin(self, steps: int) -> tuple[dict[str, Array], Extras]:
        shape, head = (steps, self.columns), self._head
        if self._deterministic:
            self._noise = np.zeros((*shape, head.noises), np.float32)
        else:
            drawn = head.noise(self._rng, (max(steps - len(self._spare_noise), 0), self.columns))
            if self._colored:
                drawn[..., head.normals] = self._colored.filtered(drawn[..., head.normals])
            noise = np.concatenate([self._spare_noise, drawn]) if len(self._spare_noise) else drawn
            self._noise, self._spare_noise = (
                (noise[:steps].copy(), noise[steps:]) if len(noise) > steps else (noise, drawn[:0])
            )
        self._outs = np.zeros((*shape, head.outputs), np.float32)
        self._constants = np.zeros((*shape, head.constants), np.float32)
        self._chosen = {
            leaf.name: np.zeros((*shape, *leaf.shape), leaf.dtype) for leaf in self.buffers.group.action.leaves
        }
        self._policies = np.empty(shape, np.int32)
        self._policies[:], self._constants[:] = self._policy_ids, self._constant
        if self._random is None and RANDOM in self._next_policy_ids:
            self._random = RandomActor(self.buffers, self._entropy)
        if self._random:
            self._random.begin(steps)
        self._choices = (
            self._chosen[self._action_name] if head.is_argmax and not (self._random or self._fixed_players) else None
        )
        self._native = None
        return self._chosen | {POLICY: self._policies}, partial(_extras, head, self._outs, self._constants, self._noise)

    def give_back(self, steps: int) -> None:
        if not self._deterministic:
            self._spare_noise = np.concatenate([self._noise[len(self._noise) - steps :], self._spare_noise])
        if self._random:
            self._random.give_back(steps)

    def act(self, t: int) -> dict[str, Array]:
        if self._awaits_resets:
            self._switch_policies(t)
        if self._masked:
            self.require_legal(self._head)
        if self._kernel:
            if self._native is None:
                self._native = self._kernel.stepper(
                    self._kernel_rows, self._cells, self._outs, self._noise, self._choices
                )
            if self._multi_agent:
                self._kernel_rows[:] = np.where(self.buffers.ready(), self._places, -1)
            self._native(t)
            if self._choices is not None:  # No copy is needed: each env gets a scalar.
                return {self._action_name: self._choices[t]}
            out = self._outs[t]
        elif self._sole_pass:
            out, memory = self._sole_pass(self.buffers.pack(self._cells))
            self._outs[t] = out
            if memory is not None:
                self.inputs[MEMORY][:] = memory
        else:
            out = self._run_passes(self._outs[t])
        actions = self._choose(out, self._constant, self._noise[t])
        if self._random:
            for name, action in self._random.act(t).items():
                actions[name][self._policy_ids == RANDOM] = action[self._policy_ids == RANDOM]
        for policy_id, player in self._fixed_players.items():
            player.act((self.buffers.ready() & (self._policy_ids == policy_id)).nonzero()[0], actions)
        for name, action in actions.items():
            self._chosen[name][t] = action
        return actions

    def _run_passes(self, outs: Array) -> Array:
        self._narrow_passes(ready := self.buffers.ready())
        for columns, forward in self._passes:
            acting = ready[columns]
            if not np.count_nonzero(acting):
                continue
            if columns.ndim == 1:  # A stacked pass keeps its shape, and works out some actions that are not needed.
                columns, acting = columns[acting], acting[acting]
            outs[columns], memory = forward(
                self.buffers.pack({name: cells[columns] for name, cells in self._cells.items()})
            )
            if memory is not None:
                self.inputs[MEMORY][columns[acting]] = memory[acting]
        return outs

    def _narrow_passes(self, ready: Array) -> None:
        """A stacked pass acts for all its columns, so the passes are made anew once most of those agents have died."""
        self._steps_since_narrowing += 1
        if self._served is not None and np.count_nonzero(ready > self._served):
            self._passes, self._served = self._all_passes, None
        served = self.columns if self._served is None else np.count_nonzero(self._served)
        is_due = (
            self._steps_since_narrowing > _LEAST_TO_NARROW
            and served > _LEAST_TO_NARROW
            and 3 * np.count_nonzero(ready) < served
        )
        # Not in a game of turns, where those who act now did not act before and will not act next.
        if is_due and not np.count_nonzero(ready > self._was_ready):
            self._passes = self._stack.forward_passes(
                np.where(ready, self._policy_ids, RANDOM), self._bind, all_act=False
            )
            self._served, self._steps_since_narrowing = ready, 0
        self._was_ready = ready

    def _switch_policies(self, t: int) -> None:
        buffers = self.buffers
        opening = (buffers.inputs[STATUS] & OPENING).nonzero()[0] if self._multi_agent else buffers.ended
        if len(opening) and (self._policy_ids[opening] != self._next_policy_ids[opening]).any():
            self._policy_ids[opening] = self._next_policy_ids[opening]
            self._bind_policies()
            self._policies[t:], self._constants[t:] = self._policy_ids, self._constant

    def _bind_policies(self) -> None:
        self._constant = self._stack.constants(self._policy_ids)
        self._awaits_resets = bool((self._policy_ids != self._next_policy_ids).any())
        self._kernel = self._native = None
        if self._fits_kernel and not np.isin(self._policy_ids, [RANDOM, *self._fixed_players]).all():
            in_use, self._places = self._stack.in_use(self._policy_ids)
            self._kernel, self._kernel_rows = kernel.Kernel(self._model, in_use), self._places.copy()
            return
        self._passes = self._all_passes = self._stack.forward_passes(self._policy_ids, self._bind, self._all_act)
        self._served = None
        self._steps_since_narrowing = 0
        alone = len(self._passes) == 1 and self._passes[0][0].shape == (self.columns,) and not self._multi_agent
        self._sole_pass = self._passes[0][1] if alone else None
