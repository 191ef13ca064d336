"""Filming an env."""

import contextlib
import dataclasses
import importlib.util
import os
from pathlib import Path
from typing import Any

import numpy as np

from canter.data.ragged import Array
from canter.errors import UsageError
from canter.files import replacing
from canter.score.evaluator import Evaluator
from canter.score.objective import objective_for
from canter.score.players import Players
from canter.store.run import Run

_MOST_FRAMES = 20_000
_CANNOT = "--video cannot film this env: with render_mode='rgb_array',"


def require_filmable(path: str, run: Run) -> None:
    """Has the env draw one frame before anything is played, so that a mistake does not wait for the end."""
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"--video takes an .mp4 or .gif file, not {path}.")
    if importlib.util.find_spec("imageio_ffmpeg") is None:
        raise UsageError("--video needs a package that is not installed: pip install imageio-ffmpeg")
    factory = _rendering(run).eval_factories()[0]
    try:
        made = factory()
    except (TypeError, ValueError, AssertionError, NotImplementedError) as error:
        run.eval_factories()[0]().close()  # If this fails too, filming is not the cause.
        cause = str(error).partition(" was raised from")[0]
        raise UsageError(f"{_CANNOT} making it fails ({type(error).__name__}: {cause}).") from None
    try:
        made.reset()
        _render(made)
    finally:
        made.close()


def film(path: str, run: Run, players: Players, **rules: Any) -> None:
    """Films the first episode of the run's evaluation."""
    with (
        replacing(Path(path).expanduser()) as staged,
        contextlib.closing(_Camera(staged)) as camera,
        contextlib.closing(Evaluator(_rendering(run), workers=0)) as evaluator,
    ):
        objective_for(run).evaluate(evaluator, players, 1, watch=camera.shoot, **rules)
    print(f"Wrote {path}")


def _rendering(run: Run) -> Run:
    return dataclasses.replace(run, eval_env_kwargs={**run.eval_env_kwargs, "render_mode": "rgb_array"})


class _Camera:
    """Writes frames as they come, so that a long episode needs no more memory than a short one."""

    def __init__(self, path: Path) -> None:
        self._path, self._frames = path, 0
        self._writer: Any = None

    def shoot(self, env: Any) -> None:
        if self._frames >= _MOST_FRAMES:
            return
        frame = _render(env)
        if self._writer is None:
            self._open(frame, getattr(env, "metadata", {}).get("render_fps") or 30)
        if frame.shape[:2] != self._size:  # A film has one size, so later frames are stretched to that of the first.
            rows, columns = (np.arange(side) * now // side for side, now in zip(self._size, frame.shape, strict=False))
            frame = frame[rows[:, None], columns]
        self._writer.send(np.ascontiguousarray(frame))
        self._frames += 1

    def _open(self, frame: Array, fps: float) -> None:
        import imageio_ffmpeg

        os.environ["IMAGEIO_FFMPEG_NO_PREVENT_SIGINT"] = "1"  # Otherwise it forks, which JAX's threads make unsafe.
        self._size, is_gif = frame.shape[:2], self._path.suffix.lower() == ".gif"
        self._writer = imageio_ffmpeg.write_frames(
            str(self._path.absolute()),
            self._size[::-1],
            fps=fps,
            macro_block_size=1 if is_gif else 2,
            ffmpeg_log_level="error",
            **({"codec": "gif", "pix_fmt_out": "rgb8", "quality": None} if is_gif else {}),
        )
        self._writer.send(None)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _render(env: Any) -> Array:
    try:
        return as_frame(env.render(), _CANNOT)
    except NotImplementedError:
        raise UsageError(f"{_CANNOT} it has no render().") from None


def as_frame(drawn: Any, cannot: str) -> Array:
    """`[height, width, 3]` bytes. Frames may be grey, have alpha or have channels first; floats may run to 1 or 255."""
    frame = np.asarray(drawn)
    frame = frame[0] if frame.ndim == 4 else frame  # A batched env draws each of its envs.
    if frame.ndim not in (2, 3) or frame.dtype.kind not in "biuf" or not frame.size:
        raise UsageError(f"{cannot} render() gives no image.")
    frame = np.atleast_3d(frame)
    frame = frame if frame.shape[2] in (1, 3, 4) else np.moveaxis(frame, 0, 2)
    if frame.shape[2] not in (1, 3, 4):
        raise UsageError(f"{cannot} render() gives an array with no axis of 1, 3 or 4 colours.")
    if frame.dtype != np.uint8:
        frame = np.nan_to_num(frame * (255.0 if frame.dtype.kind in "bf" and not (frame > 1).any() else 1.0))
        frame = frame.clip(0, 255).round().astype(np.uint8)
    return frame.repeat(3, 2) if frame.shape[2] == 1 else frame[..., :3]
