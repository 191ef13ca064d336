"""A building's battery, on a year of real load, solar and day-ahead prices, with 24 hours of forecasts.

pip install --no-deps building-energy-storage-simulation==0.9.0 && pip install "setuptools<80"

No shim. It trains on January to August and is tested on October to December. It reports the week's end as `terminated`,
and draws each week's start from NumPy's global generator, whatever the seed. Planning on the same forecasts with a
linear programme saves about 1.5 times what the rule does.
"""

import numpy as np

PERIODS = {"train": (0, 5840), "validation": (5840, 6570), "test": (6570, 8760)}
CAPACITY, POWER, AHEAD, WEEK = 400.0, 100.0, 24, 168  # kWh, kW, hours of forecast, hours in an episode


def make(period="train"):
    from building_energy_storage_simulation import BuildingSimulation, Environment

    year, rows = BuildingSimulation(), slice(*PERIODS[period])
    tables = year.electricity_load_profile[rows], year.solar_generation_profile[rows], year.electricity_price[rows]
    return Environment(BuildingSimulation(*tables, CAPACITY, POWER), WEEK, AHEAD, True)


def make_test():
    return make("test")


def rule(obs, mask=None):
    """Store spare solar, charge in the cheapest fifth of the coming half day, and cover the load in its dearer half."""
    load, solar, price = np.reshape(obs[1:], (3, AHEAD))
    net, rank = load - solar, (price[:12] < price[0]).mean()
    power = -net[0] if net[0] < 0 or rank >= 0.5 else POWER * (rank < 0.2 and net[:12].min() > 0)
    return np.float32([np.clip(power / POWER, -1, 1)])
