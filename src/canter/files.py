"""Writing a file so that it is replaced whole or not at all."""

import contextlib
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_STAGING, _LOCK = ".canter-partial", ".lock"
_TRIES_TO_REPLACE = 200


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to fill, which takes the place of `path` if the block ends well.

    It lies in a hidden folder of its own, since libraries put further files beside it. The writer holds a lock for
    that folder, so one whose lock is free was left by a process that was killed, and the next writer here removes it.
    """
    import filelock  # Slow to import, and workers have no need of it.

    path = Path(os.path.realpath(path))  # A link stays a link.
    path.parent.mkdir(parents=True, exist_ok=True)
    for lock in path.parent.glob(f".*{_STAGING}{_LOCK}"):
        with contextlib.suppress(OSError):  # Its writer lives, or it is another user's.
            filelock.FileLock(lock).acquire(blocking=False).lock.release()
            _remove(lock.with_suffix(""))
    staging = path.with_name(f".{secrets.token_hex(4)}{_STAGING}")
    try:
        with filelock.FileLock(f"{staging}{_LOCK}"):
            staging.mkdir()
            (partial := staging / path.name).touch()
            mode = stat.S_IMODE(partial.stat().st_mode)
            yield partial
            partial.chmod(mode)  # safetensors makes its files private, whatever the umask.
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            _replace(partial, path)
    finally:
        _remove(staging)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


def _remove(staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    Path(f"{staging}{_LOCK}").unlink(missing_ok=True)


def _replace(new: Path, old: Path) -> None:
    """Windows will not replace a file that is open. A reader or a virus scanner soon lets go."""
    for _ in range(_TRIES_TO_REPLACE if sys.platform == "win32" else 0):
        try:
            return os.replace(new, old)
        except PermissionError:
            time.sleep(0.05)
    return os.replace(new, old)
