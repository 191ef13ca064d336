"""Strategies and comparisons that many tests share."""

import subprocess
import sys
import time
import traceback

import numpy as np
import psutil
from gymnasium import spaces
from hypothesis import strategies as st

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
dense_spaces = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(-2, 5, shape, dtype),
        shapes,
        st.sampled_from([np.float32, np.float64, np.int16]),
    ),
    st.builds(lambda shape: spaces.Box(0, 255, shape, np.uint8), shapes),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-3, 3)),
    st.sampled_from([spaces.MultiDiscrete([2, 4], start=[-1, 3]), spaces.MultiDiscrete([[2, 3], [3, 3]])]),
    st.sampled_from([spaces.MultiBinary(3), spaces.MultiBinary([2, 2])]),
)


def nested(leaves):
    def containers(inner):
        return st.one_of(
            st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
            st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict),
        )

    return st.recursive(leaves, containers, max_leaves=4)


sequence_spaces = st.builds(
    lambda element, stack: spaces.Sequence(element, stack=stack), nested(dense_spaces), st.booleans()
)
opaque_spaces = st.sampled_from(
    [
        spaces.Text(8),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
        spaces.Sequence(spaces.Text(3)),
    ]
)
any_spaces = nested(st.one_of(dense_spaces, sequence_spaces, opaque_spaces))


def assert_same(ours, theirs):
    """Equal in structure, dtypes and values."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, tuple | list) or getattr(theirs, "dtype", None) == np.dtype(object):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(ours, theirs, strict=True)


def at(tree, *index):
    if isinstance(tree, dict):
        return {key: at(part, *index) for key, part in tree.items()}
    return tuple(at(part, *index) for part in tree) if isinstance(tree, tuple) else tree[index]


def told(caught):
    """All that a user sees of an exception."""
    return "".join(traceback.format_exception_only(caught.value))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_files():
    """How many descriptors or handles this process has."""
    return psutil.Process().num_handles() if psutil.WINDOWS else psutil.Process().num_fds()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def script(folder, source, **options):
    """Starts `source` as a user's script that can import the toys."""
    (folder / "script.py").write_text(f"import sys; sys.path += {sys.path!r}\n{source}", "utf-8")
    return subprocess.Popen([sys.executable, "script.py"], cwd=folder, stdout=subprocess.PIPE, text=True, **options)


def planned(trainer, steps=1):
    """Makes the trainer's plan final, as its first `train` would, so that a test can reach into its last runner."""
    from canter.plan.pilot import Budget

    trainer._runner = trainer._planner.final_runner(trainer._runner, Budget(steps))
    return trainer
