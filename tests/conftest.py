import os
import signal
import sys
import tempfile

import psutil
import pytest
from hypothesis import HealthCheck, settings

# Two virtual devices, so that placement can be tested without a GPU.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ["DO_NOT_TRACK"] = "true"
# Hundreds of workers import the package, and many tests compile the same update.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
_caches = tempfile.TemporaryDirectory()
os.environ["XDG_CACHE_HOME"] = _caches.name
os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
# A shell starts background jobs with Ctrl-C ignored, and the scripts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    lacking = {"linux": set(), "win32": {"linux", "posix"}}.get(sys.platform, {"linux"})
    left_out = [item for item in items if lacking & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def new_children():
    """A function that lists the living processes started since the test began."""
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    return lambda: [child for child in psutil.Process().children(recursive=True) if child.pid not in before]
