"""Current control of a permanent-magnet motor at 10 kHz. Each episode scales the motor's parameters by up to 30%.

pip install --no-deps gym-electric-motor==3.0.3 && pip install matplotlib

`Motor` is the package's env as a drive engineer sets it up: voltages in the rotor's frame, a step of dead time,
and 50 ms episodes. The rule is a PI controller.
With `hold=True`, the info keys `last_error` and `change` show offset and chatter.
"""

import gym_electric_motor as gem
import gymnasium
import numpy as np
from gym_electric_motor import physical_system_wrappers as wrappers
from gym_electric_motor.physical_systems.solvers import EulerSolver

NOMINAL = {"l_d": 0.37e-3, "l_q": 1.2e-3, "r_s": 18e-3, "psi_p": 66e-3}
AMPS, VOLTS, SPEED, TAU = 400.0, 150.0, 300.0, 1e-4  # The scales of currents and actions, electrical rad/s, a step


class Motor(gymnasium.Wrapper):
    """The observation is both currents, their references and the last action.

    `spread`: each episode scales each parameter by up to this much. `scales`: fixed factors.
    `errors`: also show reference minus current. `hold`: constant references.
    `trip`: the reward for tripping the current limit, which is -10 as published.
    """

    def __init__(self, spread=0.0, scales=None, errors=False, trip=None, hold=False, steps=500):
        inner = [wrappers.DeadTimeProcessor(), wrappers.DqToAbcActionProcessor.make("PMSM")]
        options = {"physical_system_wrappers": inner, "state_filter": ["i_sd", "i_sq"], "ode_solver": EulerSolver()}
        if hold:
            parts = [
                gem.reference_generators.WienerProcessReferenceGenerator((1e-9, 2e-9), reference_state=s)
                for s in ("i_sd", "i_sq")
            ]
            options["reference_generator"] = gem.reference_generators.MultipleReferenceGenerator(parts)
        super().__init__(
            gem.make(
                "Cont-CC-PMSM-v0", visualization=(), reward_function={"violation_reward": trip}, **options
            ).unwrapped
        )
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (8 if errors else 6,))
        self.spread, self.scales, self.errors, self.steps = spread, scales or {}, errors, steps
        self.rng = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        motor = self.env.physical_system.electrical_motor
        for name, value in NOMINAL.items():
            motor.motor_parameter[name] = value * self.scales.get(name, 1) * (1 + self.spread * self.rng.uniform(-1, 1))
        motor._update_model()
        (currents, self.reference), _ = self.env.reset(seed=int(self.rng.integers(2**31)))
        self.action, self.count, self.error, self.chatter, self.peak = np.zeros(2), 0, 0.0, 0.0, 0.0
        return self.observe(currents), {}

    def step(self, action):
        (currents, reference), reward, tripped, _, _ = self.env.step(action)
        now = AMPS * np.abs(currents - self.reference).mean()
        change = VOLTS * np.abs(action - self.action).mean()
        self.count, self.error, self.chatter = self.count + 1, self.error + now, self.chatter + change
        self.action, self.reference = np.array(action), reference
        amps = AMPS * float(np.hypot(*currents))
        self.peak = max(self.peak, amps)
        info = {
            "amps": amps,
            "peak": self.peak,
            "error": self.error / self.count,
            "last_error": now,
            "chatter": self.chatter / self.count,
            "change": change,
            "tripped": float(tripped),
        }
        return self.observe(currents), reward, bool(tripped), self.count == self.steps, info

    def observe(self, currents):
        extra = [self.reference - currents] if self.errors else []
        return np.concatenate([currents, self.reference, self.action, *extra], dtype=np.float32)


def make():
    return Motor(spread=0.3)


class rule:
    """The textbook controller: the magnitude optimum, with decoupling and anti-windup, for the nominal motor."""

    inductance = np.array([NOMINAL["l_d"], NOMINAL["l_q"]])

    def __init__(self):
        self.integral = np.zeros(2)

    def __call__(self, obs, mask=None):
        current, error = AMPS * obs[:2], AMPS * (obs[2:4] - obs[:2])
        flux = self.inductance * current + [NOMINAL["psi_p"], 0]
        proportional = self.inductance / (3 * TAU) * error
        volts = proportional + self.integral + SPEED * np.array([-flux[1], flux[0]])
        self.integral += proportional / 30 * (np.abs(volts) < VOLTS)
        return np.clip(volts / VOLTS, -1, 1)
