"""Filming an env."""

import importlib.util
from pathlib import Path
from typing import Any, Self

import numpy as np

from canter.errors import UsageError

_MOST_FRAMES = 20_000


def require_writable(path: str) -> None:
    """Checked before a run starts, so that a mistake does not wait for its end."""
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise UsageError(f"--video takes an .mp4 or .gif file, not {path}.")
    if importlib.util.find_spec("imageio_ffmpeg") is None:
        raise UsageError("--video needs a package that is not installed: pip install imageio-ffmpeg")


class Camera:
    """Writes frames as they come, so that a long episode needs no more memory than a short one."""

    def __init__(self, path: str) -> None:
        self._path, self._frames = Path(path).expanduser(), 0
        self._writer: Any = None

    def shoot(self, env: Any) -> None:
        if self._frames >= _MOST_FRAMES:
            return
        frame = env.render()
        if not isinstance(frame, np.ndarray) or frame.ndim != 3:
            raise UsageError("This env cannot be filmed: with render_mode='rgb_array', render() gives no image.")
        if self._writer is None:
            import imageio_ffmpeg

            self._path.parent.mkdir(parents=True, exist_ok=True)
            is_gif = self._path.suffix.lower() == ".gif"
            self._writer = imageio_ffmpeg.write_frames(
                str(self._path.absolute()),
                frame.shape[1::-1],
                fps=getattr(env, "metadata", {}).get("render_fps") or 30,
                macro_block_size=1 if is_gif else 2,
                ffmpeg_log_level="error",
                **({"codec": "gif", "pix_fmt_out": "rgb8", "quality": None} if is_gif else {}),
            )
            self._writer.send(None)
        self._writer.send(np.ascontiguousarray(frame[..., :3], np.uint8))
        self._frames += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            self._writer.close()
