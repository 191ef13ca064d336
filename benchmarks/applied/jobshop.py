"""Job-shop dispatching: choose which waiting operation a machine takes next, on random 10x10 instances.

pip install --no-deps job-shop-lib==1.7.2 && pip install matplotlib networkx imageio

`Shop` drives the package's dispatcher, and shows the operations that can start now as a set. Action i picks the i-th of
them, and there is no mask. The return is minus the makespan. The rule takes the job with the most work remaining.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from job_shop_lib import JobShopInstance
from job_shop_lib.benchmarking import load_benchmark_instance
from job_shop_lib.dispatching import Dispatcher, filter_non_immediate_operations


class Shop(gymnasium.Env):
    """Picks one of the operations that can start now. Steps that offer no choice are played at once.

    `instance` names a benchmark, such as "ta01".
    """

    observation_space = spaces.Dict({"jobs": spaces.Sequence(spaces.Box(-np.inf, np.inf, (10,)), stack=True)})
    action_space = spaces.Discrete(100)

    def __init__(self, jobs=10, machines=10, instance=None):
        self.size, self.name = (jobs, machines), instance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.name:
            self.instance = load_benchmark_instance(self.name)
        else:
            order = self.np_random.random(self.size).argsort(axis=1)
            self.instance = JobShopInstance.from_matrices(
                self.np_random.integers(1, 100, self.size).tolist(), order.tolist()
            )
        self.times = np.array([[op.duration for op in job] for job in self.instance.jobs], float)
        self.routes = np.array([[op.machine_id for op in job] for job in self.instance.jobs])
        self.work = np.c_[self.times[:, ::-1].cumsum(1)[:, ::-1], np.zeros(len(self.times))]
        self.load = np.bincount(self.routes.ravel(), self.times.ravel())
        self.dispatcher, self.makespan = Dispatcher(self.instance, filter_non_immediate_operations), 0
        self.advance()
        return self.observe(), {}

    def step(self, action):
        self.dispatch(self.ready[action])
        ended, before = self.advance(), self.makespan
        self.makespan = self.dispatcher.schedule.makespan()
        return self.observe(), before - self.makespan, ended, False, {"makespan": self.makespan}

    def dispatch(self, op):
        self.load[op.machine_id] -= op.duration
        self.dispatcher.dispatch(op, op.machine_id)

    def advance(self):
        """Goes on to the next machine for which two operations compete, and says whether the schedule is complete."""
        while not self.dispatcher.schedule.is_complete():
            ready = self.dispatcher.available_operations()
            machine = min(op.machine_id for op in ready)
            self.ready = [op for op in ready if op.machine_id == machine]
            if len(self.ready) > 1:
                return False
            self.dispatch(self.ready[0])
        self.ready = []
        return True

    def observe(self):
        if not self.ready:
            return {"jobs": np.zeros((0, 10), np.float32)}
        now, machines = self.dispatcher.current_time(), self.times.shape[1]
        job, place = np.array([(op.job_id, op.position_in_job) for op in self.ready]).T
        after, last = np.minimum(place + 1, machines - 1), place == machines - 1
        places = np.array(self.dispatcher.job_next_operation_index)
        left, following = self.work[np.arange(len(places)), places], self.routes[job, after]
        busy = np.maximum(np.array(self.dispatcher.machine_next_available_time) - now, 0)
        waiting = places < machines
        queue = np.bincount(self.routes[waiting, places[waiting]], self.times[waiting, places[waiting]], machines)
        bound = max(left.max(), self.load.max())
        columns = [
            self.times[job, place] / 99,
            left[job] / left.max(),
            left[job] / bound,
            1 - place / machines,
            ~last * self.times[job, after] / 99,
            ~last * busy[following] / 99,
            ~last * np.log1p(queue[following] / 99),
            ~last * self.load[following] / bound,
            np.full(len(job), self.load[self.ready[0].machine_id] / bound),
            np.full(len(job), left.sum() / self.times.sum()),
        ]
        return {"jobs": np.stack(columns, axis=1, dtype=np.float32)}


make = Shop


def rule(obs, mask=None):
    return int(obs["jobs"][:, 1].argmax())
