"""Picks the subcommand, and turns whatever goes wrong into a message and an exit status."""

import contextlib
import dataclasses
import gc
import importlib
import io
import json
import math
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import IO, Any

import canter
from canter.cli.flags import flags_of, peek
from canter.errors import ContractError, UsageError, WorkerError, suggest

_COMMANDS = {
    "train": ("train", "Train an agent."),
    "eval": ("evaluate", "Evaluate a stored run, and film it."),
    "play": ("play", "Play a stored policy yourself, in a game of turns."),
    "tune": ("tune", "Search for good settings."),
    "export": ("export", "Write a stored policy as an ONNX file."),
    "doctor": ("doctor", "Say how fast an env is, and what slows it or stops it from being learnt."),
    "report": ("report", "Write an HTML page about a run, or compare several."),
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """0 for success, 1 for a failed run or a doctor's finding, 2 for a wrong call, 130 after Ctrl-C."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv[:1] == ["--version"]:
        print(f"canter {canter.__version__}")
        return 0
    if argv[:1] in ([], ["-h"], ["--help"]):
        commands = "".join(f"  {name:8}{about}\n" for name, (_, about) in _COMMANDS.items())
        print(f"usage: canter COMMAND ...\n\n{canter.__doc__}\n\n{commands}\ncanter COMMAND --help lists its flags.")
        return 0 if argv else 2
    # As under `python -m`, so that "module:Env" finds a module here. Last, so that nothing here shadows a library.
    sys.path.append(os.getcwd())
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _interrupt)
    warnings.formatwarning = _format_warning
    with _private_stdout(_wants_json(argv)) as json_out:
        status, result = _run(argv[0], argv[1:])
        if json_out:
            print(json.dumps(_without_nan(result)), file=json_out)
    return status


def _interrupt(number: int, frame: object) -> None:
    """Not by way of SIGINT, which a script's background jobs ignore. A second must not cut the saving short."""
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@dataclasses.dataclass
class _Output:
    config: str | None = None
    json: bool = False


def _wants_json(argv: list[str]) -> bool:
    """Decided before anything can print. A mistake in the flags or the settings file is reported later."""
    given = {"json": "--json" in argv}
    with contextlib.suppress(UsageError):
        given = peek(flags_of(_Output), argv)
        if "json" not in given and given.get("config"):
            from canter.store.settings_file import read_config  # It imports NumPy, which --help has no need of.

            given = read_config(str(given["config"]), ["trainer"])
    return given.get("json") is True and not {"-h", "--help"} & set(argv)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
) -> str:
    is_ours = category is RuntimeWarning and filename.startswith(os.path.dirname(canter.__file__))
    return f"canter: {message}\n" if is_ours else f"{filename}:{lineno}: {category.__name__}: {message}\n"


def _run(name: str, argv: list[str]) -> tuple[int, dict[str, Any]]:
    try:
        if name not in _COMMANDS:
            raise UsageError(f"There is no command {name!r}.{suggest(name, _COMMANDS) or ' See canter --help.'}")
        return _load(name).run(argv)  # type: ignore[no-any-return]
    except KeyboardInterrupt:
        print("canter: interrupted.", file=sys.stderr)
        return _INTERRUPTED, {"error": "interrupted"}
    except Exception as error:
        status, message = _explain(error)
        print(f"canter: {message}", file=sys.stderr)
        return status, {"error": message}


def _load(command: str) -> ModuleType:
    """Imports make many objects that live for good. Searching them for garbage would take half a second."""
    gc.disable()
    try:
        return importlib.import_module(f"canter.cli.{_COMMANDS[command][0]}")
    finally:
        gc.freeze()
        gc.enable()


def _explain(error: Exception) -> tuple[int, str]:
    """One line where the cause is known. A bug, in an env or in canter, keeps its traceback."""
    import gymnasium

    notes = getattr(error, "__notes__", [])
    if isinstance(error, UsageError):
        return 2, str(error)
    if isinstance(error, gymnasium.error.DependencyNotInstalled) or type(error).__name__ == "FailedToImport":
        return 2, " ".join(str(error).split())
    if isinstance(error, ModuleNotFoundError):
        return 2, f"{error}. Install the package that provides it."
    if (
        isinstance(error, TypeError)
        and any("constructor" in note for note in notes[:1])
        and "__init__() " in str(error)
    ):
        return 2, f"{str(error).partition(' was raised from')[0]}. Check --env-kwargs."
    if isinstance(error, ContractError | WorkerError | FloatingPointError) or (
        isinstance(error, OSError) and not notes
    ):
        return 1, str(error)
    if notes and notes[-1].startswith("In the worker"):  # The caller's own frames would only be noise.
        return 1, "\n".join([f"{type(error).__name__}: {error}", *notes])
    return 1, f"{type(error).__name__}: {error}\n" + "".join(traceback.format_exception(error)).rstrip()


@contextlib.contextmanager
def _private_stdout(wanted: bool) -> Iterator[IO[str] | None]:
    """Gives the real standard output, and points descriptor 1 at standard error for good.

    Whatever an env prints, from C, from a worker or at exit, then cannot spoil the JSON.
    """
    if not wanted:
        yield None
        return
    with os.fdopen(os.dup(1), "w") as real:
        os.dup2(2, 1)
        yield real


def _without_nan(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _without_nan(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_without_nan, data))
    return None if isinstance(data, float) and not math.isfinite(data) else data
