"""The C kernel for the plumbing of a step does just what the Python does."""

import shutil
import sysconfig
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import canter
from canter.envs import single_agent
from canter.steps import kernel, plain

COMPILER = (sysconfig.get_config_var("CC") or "cl").split()[0]
pytestmark = pytest.mark.skipif(kernel is plain and not shutil.which(COMPILER), reason="There is no C compiler.")


def test_the_kernel_has_been_built():
    assert kernel is not plain, "Run pip install -v -e . to see the compiler's error."


CALLS = st.tuples(st.booleans(), st.sampled_from(["post", "receive", "is_ready", "spin", "sleep"]), st.integers(0, 7))


@given(st.lists(CALLS, max_size=80), st.integers(0, 255))
def test_signals(calls, start):
    def run(module):
        lines = [memoryview(bytearray([start, 0])) for _ in range(2)]
        ends = [module.Signals(*lines, False), module.Signals(*lines[::-1], True)]
        for is_caller, name, number in calls:
            end = ends[is_caller]
            if name == "sleep":
                lines[is_caller][plain.SLEEPS] = number % 2
            else:
                arguments = {"post": [number], "spin": [60 if end.is_ready() else 1e-5]}.get(name, [])
                yield getattr(end, name)(*arguments), list(map(bytes, lines))

    assert list(run(kernel)) == list(run(plain))


@given(
    st.lists(st.tuples(st.sampled_from(["f4", ">f8", "u1", "?"]), st.lists(st.integers(0, 3), min_size=1, max_size=3)))
)
def test_recorder(forms):
    def run(module):
        rng = np.random.default_rng(0)
        pairs = [(np.zeros((4, *shape), dtype), np.zeros(shape, dtype)) for dtype, shape in forms]
        record = module.recorder(pairs)
        for t in (0, 3, 1):
            for _, now in pairs:
                now[...] = rng.integers(3, size=now.shape)
            record(t)
        return pairs

    assert_same(run(kernel), run(plain))


def test_the_kernel_writes_past_no_end():
    with pytest.raises(IndexError):
        kernel.recorder([(np.zeros((2, 3)), np.zeros(3))])(2)
    with pytest.raises(ValueError, match="do not fit"):
        kernel.stepper(print, [], np.zeros(1, np.int64), np.zeros(3), np.zeros((2, 4)), None, None)
    with pytest.raises(IndexError):
        kernel.stepper(print, [], np.zeros(1, np.int64), np.zeros(1), None, None, None)([print] * 2, [0, 0])


GOOD = np.arange(6, dtype=np.float32).reshape(2, 3)
OBSERVATIONS = [GOOD, GOOD + 1, GOOD.astype("f8"), GOOD.astype("i4"), GOOD.astype(">f4"), GOOD.tolist(), GOOD[::-1]]
REWARDS = [1.5, -1.0, 2, True, np.float64(3), np.float32(0.1), np.ones(1)]
FLAGS = [False] * 6 + [np.False_, 0, True, np.True_]
NUMBERS = [0.5, np.float64(-1), np.float32(0.1), 7, -1, 1 << 70, True, np.int64(5), np.int32(3), np.bool_(True), "text"]
BAD = [
    (GOOD.T, 0.0, False, False, {}),
    (GOOD.ravel(), 0.0, False, False, {}),
    (GOOD, "1", False, False, {}),
    (GOOD, 0.0),
]
BAD += [(GOOD, 0.0, np.zeros(2), False, {}), (GOOD, 0.0, False, False, 3), KeyError("broken")]
INFOS = st.dictionaries(st.sampled_from("abc"), st.sampled_from(NUMBERS), max_size=3)
RESULTS = st.tuples(*map(st.sampled_from, (OBSERVATIONS, REWARDS, FLAGS, FLAGS)), st.integers(0, 2))


class Scripted(gymnasium.Env):
    observation_space, action_space = spaces.Box(-9, 9, (2, 3)), spaces.Discrete(2)

    def __init__(self, results):
        self._results = results

    def reset(self, seed=None, options=None):
        return -GOOD, {}

    def step(self, action):
        if isinstance(result := next(self._results), Exception):
            raise type(result)(*result.args)
        return result


@given(st.lists(RESULTS, min_size=9, max_size=30), st.tuples(INFOS, INFOS, st.just({})), st.sampled_from(BAD))
@settings(max_examples=200)
def test_stepper(results, infos, bad):
    def run(module):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(single_agent, "kernel", module)
            script = iter([*((*rest, infos[which]) for *rest, which in results), bad])
            envs = canter.VectorEnv([partial(Scripted, script)] * 3, workers=0, autoreset_mode="SameStep")
        envs.reset()
        steps = [envs.step(np.zeros(3, np.int64)) for _ in range(len(results) // 3)]
        with pytest.raises((canter.ContractError, KeyError)) as error:
            envs.step(np.zeros(3, np.int64))
        return steps, repr(error.value), getattr(error.value, "__notes__", [])

    assert_same(run(kernel), run(plain))
