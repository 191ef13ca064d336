"""An insulin pump: keep a simulated adolescent's glucose in range for 12 hours, with meals that are not announced.

pip install --no-deps simglucose==0.2.11   (MIT)

The package's Gymnasium env needs the old Gym, so `Pump` puts the same parts together, with its spaces. Its own
reward adds up to the first risk less the last, so here a step pays 1 if glucose is from 70 to 180 mg/dl.
The pump can give 30 units a minute, and the patient needs about 0.014. The rule is a PD controller around that.
"""

import datetime
import sys
import types
from unittest import mock

import gymnasium
import numpy as np

from benchmarks.applied.charging import find

STEPS, BASAL = 240, 0.014


class Pump(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1000, (1,)), gymnasium.spaces.Box(0, 30, (1,))

    def reset(self, *, seed=None, options=None):
        from simglucose.actuator.pump import InsulinPump
        from simglucose.patient.t1dpatient import T1DPatient
        from simglucose.sensor.cgm import CGMSensor
        from simglucose.simulation.env import T1DSimEnv
        from simglucose.simulation.scenario_gen import RandomScenario

        super().reset(seed=seed)
        hour, *seeds = self.np_random.integers([24, 2**31, 2**31, 2**31]).tolist()
        patient = T1DPatient.withName("adolescent#001", random_init_bg=True, seed=seeds[0])
        meals = RandomScenario(start_time=datetime.datetime(2018, 1, 1, hour), seed=seeds[1])
        self.day = T1DSimEnv(
            patient, CGMSensor.withName("Dexcom", seed=seeds[2]), InsulinPump.withName("Insulet"), meals
        )
        return np.float32([self.day.reset().observation.CGM]), {}

    def step(self, action):
        obs, _, is_in_danger, info = self.day.step(types.SimpleNamespace(basal=float(action[0]), bolus=0))
        return np.float32([obs.CGM]), float(70 <= info["bg"] <= 180), bool(is_in_danger), False, {}


def make():
    sys.modules.setdefault("pkg_resources", types.SimpleNamespace(resource_filename=find))
    for name in ("gym", "gym.envs", "gym.envs.registration"):
        sys.modules.setdefault(name, mock.MagicMock())
    return gymnasium.wrappers.TimeLimit(Pump(), STEPS)


class rule:
    def __init__(self, gain=2e-4, damping=2e-3):
        self.gain, self.damping, self.last = gain, damping, None

    def __call__(self, obs, mask=None):
        rise, self.last = obs[0] - (self.last or obs[0]), obs[0]
        return np.float32([max(BASAL + self.gain * (obs[0] - 130) + self.damping * rise, 0)])
