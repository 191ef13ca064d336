"""Runs that start from a rule or a log, keep a limit, or are compared with a baseline. Most have five seeds."""

import statistics
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np

from benchmarks.harness import Workload, seed

SPEED_STEPS = 500_000
# Half of the speed that "no limit" reaches, and the fixed penalties on speed that are tried.
SPEED_LIMITS = {"HalfCheetah-v5": (2.7, (0.5, 0.75, 0.9)), "Hopper-v5": (1.15, (0.5, 0.75, 0.9))}
POOR_TEACHER_STEPS = {"CartPole-v1": 100_000, "Acrobot-v1": 200_000, "Pendulum-v1": 200_000}


def stock_control():
    import canter
    from examples import stock

    options = {"baseline": stock.reorder, "constraints": ["fill_rate >= 0.97"], "seed": seed()}
    with canter.Trainer(stock.Stock, **options) as trainer:
        trainer.train(time="1m")
        scored = trainer.evaluate(500, best=True, env=partial(stock.Stock, held_out=True))
    figures = {"value": -scored.mean, "fill rate": scored.score("fill_rate"), "the rule's cost": -scored.baseline.mean}
    return figures | {"the rule's fill rate": scored.baseline.score("fill_rate")}


class Penalised(gymnasium.Wrapper):
    def __init__(self, name, penalty):
        super().__init__(gymnasium.make(name))
        self.penalty = penalty

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward - self.penalty * info["x_velocity"], terminated, truncated, info


def speed_limit(name, penalty=None):
    """Under canter's constraint, or else with that fixed penalty. Either is scored on the env's own reward."""
    import canter

    limit = f"mean(x_velocity) <= {SPEED_LIMITS[name][0]}"
    env, constraints = (name, [limit]) if penalty is None else (partial(Penalised, name, penalty), [])
    with canter.Trainer(env, constraints=constraints, seed=seed()) as trainer:
        trainer.train(SPEED_STEPS)
        policy = trainer.best_policy
    with canter.Trainer(name, constraints=[limit], baseline=policy, workers=0, num_envs=1) as scorer:
        scored = scorer.evaluate(10).baseline
    return {"value": scored.mean, "speed": scored.constraints[limit].value}


def lander_rule(obs, mask):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return heuristic(type("Lander", (), {"unwrapped": type("Discrete", (), {"continuous": False})}), obs)


def lander(is_taught):
    """Steps until an evaluation reaches 200, the teacher's among them, and the lowest return once cloned."""
    import canter

    returns, steps = [], []

    def evaluate(trainer, progress):
        if progress.rounds % 5 == 1:
            returns.append(trainer.evaluate(20).mean)
            steps.append(progress.steps)
        return is_taught or returns[-1] < 200

    demonstrations = lander_rule if is_taught else None
    with canter.Trainer("LunarLander-v3", demonstrations=demonstrations, seed=seed(), total_steps=1_000_000) as trainer:
        trainer.train(250_000 if is_taught else 1_000_000, evaluate)
        [imitation] = [one for one in trainer._runner.extensions if one.name == "imitation"] or [None]
        recorded = len(imitation._demonstrations.dataset) if imitation else 0
    solved = next((at for at, value in zip(steps, returns, strict=True) if value >= 200), np.inf)
    return {"value": solved + recorded} | ({"lowest": min(returns), "last": returns[-1]} if is_taught else {})


def door_key_plan(env):
    """The fewest moves to the key, the door and the goal."""
    world, plan = env.unwrapped, []
    place, direction = tuple(world.agent_pos), world.agent_dir
    for target, last in (("key", 3), ("door", 5), ("goal", 2)):
        paths, passable = {(place, direction): []}, {None, "key"} | ({"door"} if target == "goal" else set())
        for place, direction in (queue := list(paths)):
            ahead = tuple(np.add(place, [(1, 0), (0, 1), (-1, 0), (0, -1)][direction]))
            if (thing := getattr(world.grid.get(*ahead), "type", None)) == target:
                break
            moves = [(place, (direction - 1) % 4), (place, (direction + 1) % 4), (ahead, direction)]
            for action, after in enumerate(moves if thing in passable else moves[:2]):
                if after not in paths:
                    paths[after] = [*paths[place, direction], action]
                    queue.append(after)
        plan += [*paths[place, direction], last]
    return plan


def door_key():
    import csv
    import tempfile

    from minigrid.wrappers import ImgObsWrapper

    import canter

    def make():
        return ImgObsWrapper(gymnasium.make("minigrid:MiniGrid-DoorKey-8x8-v0"))

    with tempfile.TemporaryDirectory() as folder:
        with (log := Path(folder) / "log.csv").open("w", newline="") as file, make() as env:
            (writer := csv.writer(file)).writerow(
                [*(f"obs[{at}]" for at in range(147)), "action", "reward", "terminated"]
            )
            for episode in range(20):
                obs, _ = env.reset(seed=20 * seed() + episode)
                for action in door_key_plan(env):
                    seen, (obs, reward, terminated, _, _) = obs, env.step(action)
                    writer.writerow([*seen.ravel(), action, reward, terminated])
        with canter.Trainer(make, demonstrations=log, seed=seed()) as trainer:
            trainer.train(150_000)
            return {"value": trainer.evaluate(50, best=True).mean}


def hopper_logs():
    """100,000 steps each of a half-trained policy and of random play."""
    import canter

    with canter.Trainer("Hopper-v5", seed=seed(), total_steps=1_000_000, eval_every=0) as trainer:
        trainer.train(1_000_000, lambda _, progress: not progress.mean_return > 700)
    with (
        canter.Collector("Hopper-v5", trainer.policy, num_envs=4, seed=seed()) as trained,
        canter.Collector("Hopper-v5", num_envs=4, seed=seed()) as untrained,
    ):
        data = canter.Dataset.read([trained.collect(25_000), untrained.collect(25_000)])
    figures = {"the log": statistics.fmean(data.returns)}
    figures["its trained policy"] = statistics.fmean(trainer._runner.history.returns)
    for name, algorithm in {"BC": canter.BC(), "value": canter.IQL()}.items():
        with canter.Trainer("Hopper-v5", algorithm, demonstrations=data, seed=seed(), eval_every=0) as offline:
            offline.train(updates=10_000)
            figures[name] = offline.evaluate(20).mean
    return figures


def poor_teacher(name, is_taught):
    import canter

    space = gymnasium.make(name).action_space
    with canter.Trainer(
        name, demonstrations=(lambda obs, mask: space.sample()) if is_taught else None, seed=seed()
    ) as trainer:
        trainer.train(POOR_TEACHER_STEPS[name])
        return {"value": trainer.evaluate(50).mean}


def against_itself():
    """The share of 200 draws of seeds in which a policy that samples has no clear difference from itself."""
    import contextlib
    import copy
    import dataclasses

    import canter
    from canter.score.evaluator import Evaluator

    with canter.Trainer("CartPole-v1", seed=seed(), workers=0) as trainer:
        trainer.train(4_000)
    players, verdicts, policy = (
        trainer._policies.players(),
        [],
        copy.deepcopy(trainer.policy),
    )  # A copy draws other noise.
    policy.deterministic = False
    for draw in range(200):
        with contextlib.closing(Evaluator(dataclasses.replace(trainer.settings, seed=draw), 0)) as evaluator:
            scored = evaluator.score(players, 20, deterministic=False, baseline=policy)
        verdicts.append(scored.versus_baseline.verdict)
    return {"value": 100 * verdicts.count("no clear difference") / len(verdicts)}


def long_log(rows, width=4, reader="canter"):
    import resource
    import tempfile
    import time

    import pandas
    from gymnasium import spaces

    import canter

    obs = np.random.default_rng(0).uniform(-0.4, 0.4, (1000, width)).astype(np.float32).astype(str)
    lines = [f",{step},{','.join(row)},{step % 2},1.0,{step == 999},False\n" for step, row in enumerate(obs)]
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write(f"episode,step,{','.join(f'obs[{at}]' for at in range(width))},action,reward,terminated,truncated\n")
        for episode in range(rows // len(lines)):
            file.write(str(episode).join(["", *lines]))
        file.flush()
        both = spaces.Box(-1, 1, (width,)), spaces.Discrete(2)
        read = partial(canter.Dataset.read, env=both) if reader == "canter" else pandas.read_csv
        before, start = resource.getrusage(0).ru_maxrss, time.perf_counter()
        assert len(read(file.name)) == rows
        return {
            "value": time.perf_counter() - start,
            "more MB at the peak": (resource.getrusage(0).ru_maxrss - before) / 1000,
        }


def beside_pandas(rows, width):
    return Workload("s", {reader: partial(long_log, rows, width, reader) for reader in ("canter", "pandas")})


def five_seeds(unit, contenders, slow=()):
    return Workload(unit, contenders, slow=frozenset(slow), seeds=5)


WORKLOADS = {
    "limit-stock": five_seeds("cost", {"canter": stock_control}),
    "teacher-lunar": five_seeds("steps", {"canter": partial(lander, True), "no teacher": partial(lander, False)}),
    "teacher-doorkey": five_seeds("return", {"canter": door_key}),
    "logs-hopper": five_seeds("return", {"canter": hopper_logs}),
    "log-rows": beside_pandas(500_000, 4),
    "log-more-rows": beside_pandas(5_000_000, 4),
    "log-columns": beside_pandas(1000, 1000),
    "log-more-columns": beside_pandas(1000, 10_000),
    "baseline-itself": five_seeds("% no clear difference", {"canter": against_itself}),
}
for name, (_, penalties) in SPEED_LIMITS.items():
    fixed = {
        f"penalty {weight}" if weight else "no limit": partial(speed_limit, name, weight) for weight in (0, *penalties)
    }
    WORKLOADS[f"limit-{name[:-3].lower()}"] = five_seeds(
        "return", {"canter": partial(speed_limit, name)} | fixed, fixed
    )
for name in POOR_TEACHER_STEPS:
    both = {"canter": partial(poor_teacher, name, True), "no teacher": partial(poor_teacher, name, False)}
    WORKLOADS[f"random-teacher-{name[:-3].lower()}"] = five_seeds("return", both)
