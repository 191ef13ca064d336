"""Laying choices over a run, and the first ones: those that follow from the algorithm and the spaces."""

import dataclasses
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from gymnasium import spaces

from canter.data.group import Group
from canter.errors import UsageError
from canter.learn.catalogue import ALGORITHMS
from canter.learn.dqn import DQN
from canter.learn.interface.algorithm import replaced
from canter.learn.interface.offline import OfflineAlgorithm
from canter.learn.interface.on_policy import OnPolicyAlgorithm
from canter.learn.ppo import PPO
from canter.learn.sac import SAC
from canter.nets.network import Network
from canter.nets.readers.module_encoder import ModuleEncoder
from canter.store.checkpoint import to_plain
from canter.store.run import Choice, Run

log = logging.getLogger("canter")

USUAL_GAMMA = 0.99
_MOST_IN_ROUND, _LEAST_ROLLOUT = 8192, 32
_MOST_BYTES_TO_KEEP_ALL = 256
_FEW_NUMBERS = 2
_NOT_MEASURED = "your own algorithm may build it into its update, so it is not measured"


def with_choices(run: Run, choices: Mapping[str, Choice], closed: Collection[str] = ()) -> Run:
    """The run with those settings, which are then no longer open. Nor are the `closed`."""
    values = {name: choice.value for name, choice in choices.items()}
    of_network = {name: values[name] for name in values.keys() & Network.__dataclass_fields__.keys()}
    of_algorithm = {name: values[name] for name in values.keys() & run.algorithm.__dataclass_fields__.keys()}
    history = dataclasses.replace(
        run._history,
        choices={**run._history.choices, **{name: Choice(*to_plain(list(one))) for name, one in choices.items()}},
        open=[name for name in run._history.open if name not in (*choices, *closed)],
    )
    network = dataclasses.replace(run.network or run.algorithm.default_network, **of_network)
    changes = {"algorithm": replaced(run.algorithm, of_algorithm), "self_play": values.get("self_play", run.self_play)}
    return dataclasses.replace(run, network=network, _history=history, **changes)


def say(choices: Mapping[str, Choice]) -> None:
    for name, choice in choices.items():
        log.info("Chose %s=%s.", name, choice)


def first_choices(run: Run, groups: Sequence[Group]) -> Run:
    """The run with a value for every setting. Those that must be measured get a first guess, and are marked open."""
    algorithm, network = run.algorithm, run.network or run.algorithm.default_network
    unset = {name for name in algorithm._open if getattr(algorithm, name) is None}
    if type(algorithm) is PPO and "learning_rate" in unset and algorithm.target_kl is None:
        unset.add("target_kl")  # It guards a rate that canter has chosen, and never limits the user's.
    choices = {name: choice for name, choice in _of_algorithm(run, groups) if name in unset}
    to_measure = {*run._history.open, *(unset & {"rollout_steps"})}
    if type(algorithm) in ALGORITHMS.values():
        measured = {"gamma"} if isinstance(algorithm, DQN) else {"gamma", "n_steps"}
        guesses = {name: choices.pop(name).value for name in unset & measured}
        algorithm, to_measure = replaced(algorithm, guesses), to_measure | guesses.keys()
    if network.memory is None and network.frames is None and not isinstance(algorithm, OfflineAlgorithm):
        to_measure.add("frames")
    if could_be_game(run, groups) and run._history.checkpoint is None:
        to_measure |= {"game", *(["layers"] if run.network is None else [])}
    run = with_choices(dataclasses.replace(run, algorithm=algorithm, network=network.settled()), choices)
    return dataclasses.replace(run, _history=dataclasses.replace(run._history, open=sorted(to_measure)))


def could_be_game(run: Run, groups: Sequence[Group]) -> bool:
    """Whether it may play a league, or must."""
    is_pair = groups[0].multi_agent and sum(len(group.agents) for group in groups) == 2
    if run.self_play and (not is_pair or isinstance(run.algorithm, OfflineAlgorithm)):
        raise UsageError("self_play needs a PettingZoo env with two agents to train on.")
    return (
        is_pair and run.self_play is not False and not (run.matchmaker or isinstance(run.algorithm, OfflineAlgorithm))
    )


def _of_algorithm(run: Run, groups: Sequence[Group]) -> Iterator[tuple[str, Choice]]:
    algorithm = run.algorithm
    yield "gamma", Choice(USUAL_GAMMA, _NOT_MEASURED)
    if isinstance(algorithm, OnPolicyAlgorithm):
        envs = run.num_envs or 1
        steps = max(min(128, _MOST_IN_ROUND // envs), _LEAST_ROLLOUT)
        yield "rollout_steps", Choice(steps, f"a round then has {steps * envs:,} steps")
    else:
        yield "rollout_steps", Choice(256 if isinstance(algorithm, DQN) else 64, "the usual round for this algorithm")
    if isinstance(algorithm, PPO):
        yield from _of_ppo(algorithm, groups, isinstance(run.network and run.network.encoder, ModuleEncoder))
    elif isinstance(algorithm, tuple(ALGORITHMS.values())):
        yield from _of_off_policy(run, groups)
    else:
        yield "learning_rate", Choice(1e-3, "the usual rate for Adam")


def _of_off_policy(run: Run, groups: Sequence[Group]) -> Iterator[tuple[str, Choice]]:
    is_small_sac = isinstance(run.algorithm, SAC) and _continuous_numbers(groups) <= _FEW_NUMBERS
    yield "learning_rate", falling(2e-3 if is_small_sac else 1e-3)
    if not isinstance(run.algorithm, DQN):
        yield "n_steps", Choice(1, _NOT_MEASURED)
    elif run.constraints:
        yield "n_steps", Choice(1, "near a limit, actions differ by less than the bias of longer returns")
    else:
        yield "n_steps", Choice(5, "longer returns carry a reward back sooner")
    size = max(sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in group.obs.leaves) for group in groups)
    is_dense = all(group.obs.dense == group.obs.leaves for group in groups)
    frames = (run.network and run.network.frames) or 1
    if is_dense and size * frames <= _MOST_BYTES_TO_KEEP_ALL and not groups[0].multi_agent:
        yield "buffer_size", Choice(1_000_000, "a replay that keeps early failures does not forget how to avoid them")
    else:
        yield "buffer_size", Choice(100_000, "observations are large, or there may be many policies")


def _of_ppo(algorithm: PPO, groups: Sequence[Group], has_module: bool) -> Iterator[tuple[str, Choice]]:
    yield "epochs", Choice(8, "more passes would cost more than new steps do")
    if (numbers := _continuous_numbers(groups)) > _FEW_NUMBERS:
        rate, many = 5e-4, f"the action has {numbers} continuous numbers"
        yield "minibatch_size", Choice(256, f"{many}, so gradients are noisy")
        yield "gae_lambda", Choice(0.95, f"{many}, so long sums of rewards are noisy")
        yield "entropy_coef", Choice(0.0, f"{many}, and a bonus would keep them from becoming precise")
        yield "target_kl", Choice(0.05, f"{many}, whose small changes can add up to too large an update")
    else:
        rate = 2e-3 if has_module and not numbers else 1e-3  # Unstandardised inputs make for a slow start.
        yield "minibatch_size", Choice(128, "few or discrete actions learn sooner from small steps")
        yield "gae_lambda", Choice(0.98, "few or discrete actions can be judged by long sums of rewards")
        yield "entropy_coef", Choice([(0, 0.01), (0.8, 0)], "it explores at first, and settles before the end")
    yield "learning_rate", falling(rate) if algorithm.anneal is None else Choice(rate, "it suits these actions")


def _continuous_numbers(groups: Sequence[Group]) -> int:
    """The most in any agent's action."""
    boxes = [[leaf for leaf in group.action.leaves if isinstance(leaf.space, spaces.Box)] for group in groups]
    return max(sum(math.prod(leaf.shape) for leaf in leaves) for leaves in boxes)


def falling(rate: float) -> Choice:
    """Its last point is for a run that goes on past its budget, which must still learn."""
    return Choice([(0, rate), (1, rate / 50), (1, rate / 2)], "a rate that falls over the budget steadies the policy")
