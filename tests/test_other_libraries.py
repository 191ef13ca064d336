"""canter agrees with the libraries that it uses."""

import os

import gymnasium
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import toys
from helpers import assert_same

import canter
from canter.machine import ONE_THREAD


def test_an_info_may_be_a_row_of_a_pandas_table():
    row = pd.Series({"price": 1.5, "volume": 2.0})
    env = toys.toy(step=lambda self, action: (*toys.Counter.step(self, action)[:4], row))
    infos = []
    for envs in (gymnasium.vector.SyncVectorEnv([env] * 2), canter.VectorEnv([env] * 2, workers=0)):
        envs.reset(seed=0)
        infos.append(envs.step(np.zeros(2, int))[4])
        envs.close()
    assert_same(*infos)
    with canter.Trainer(env, canter.DQN(rollout_steps=3), info_keys=["price"], workers=0) as trainer:
        assert trainer.train(3).info == {"price": 1.5}


@pytest.mark.parametrize("chosen", [{}, {"OMP_NUM_THREADS": "2"}])
def test_acting_in_this_process_has_one_blas_thread_unless_the_user_has_chosen(chosen, monkeypatch):
    blas, seen = threadpoolctl.ThreadpoolController().select(user_api="blas"), set()

    def threads():
        return min(library.num_threads for library in blas.lib_controllers)

    monkeypatch.setattr(os, "environ", {name: os.environ[name] for name in os.environ.keys() - ONE_THREAD} | chosen)
    env = toys.toy(pay=lambda self, action: seen.add(threads()) or 0.0)
    with blas.limit(limits=2), canter.Trainer(env, canter.DQN(rollout_steps=3), workers=0) as trainer:
        trainer.train(3), trainer.evaluate(1)
        assert (seen, threads()) == ({2 if chosen else 1}, 2)
