"""Joining, starting and ending a Ray session."""

import logging
import math
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ray
from ray._private import ray_constants

from canter.errors import UsageError
from canter.machine import usable_cores

_HOMES = ("HOME", "USERPROFILE")  # Where `expanduser` looks: on POSIX, and on Windows.
_users_of_our_session: set[int] = set()
_home = tempfile.TemporaryDirectory(prefix="canter-ray-")


def join(user: int, address: str | None, cpus: float) -> None:
    if ray.is_initialized():
        if _users_of_our_session:
            _users_of_our_session.add(user)
        return
    if address := address or os.environ.get("RAY_ADDRESS"):
        try:
            ray.init(address, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"No Ray cluster answers at {address!r}: {error}") from None
    else:
        with local_only():
            ray.init(
                "local",
                num_cpus=max(math.ceil(cpus), usable_cores()),
                include_dashboard=False,
                logging_level=logging.WARNING,
            )
    _users_of_our_session.add(user)


def leave(user: int) -> None:
    if user in _users_of_our_session:
        _users_of_our_session.remove(user)
        if not _users_of_our_session:
            ray.shutdown()


@contextmanager
def local_only() -> Iterator[None]:
    """Ray nodes started in this block listen on loopback, report no usage and contact nothing outside the machine."""
    # Even with reporting off, a head node asks the clouds' metadata services, unless this file is in its home.
    Path(_home.name, "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        **dict.fromkeys(_HOMES, _home.name),
        "PYTHONUSERBASE": site.getuserbase(),
        **{f"CANTER_{name}": os.environ.get(name, "") for name in _HOMES},
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # Some heads report that they do not report.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # Despite its name, this is what keeps Ray on loopback.
    }
    with mock.patch.dict(os.environ, settings), mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def restore_home() -> None:
    """In an actor of a local session, so that envs find the user's files."""
    for name in _HOMES:
        if home := os.environ.pop(f"CANTER_{name}", None):
            os.environ[name] = home
        elif home is not None:
            os.environ.pop(name, None)
