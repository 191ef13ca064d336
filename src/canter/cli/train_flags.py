"""The flags of `canter train` and `canter tune`: their own, then those of the algorithm, the network and the run."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from canter.cli.flags import Flag, flags_of, parse_flags, peek
from canter.errors import UsageError, require_choice, suggest, whole
from canter.learn.catalogue import ALGORITHMS, find_algorithm
from canter.learn.interface.algorithm import OTHER_NAMES
from canter.learn.interface.offline import OfflineAlgorithm
from canter.machine import usable_cores
from canter.store.run import Run
from canter.store.settings_file import LACKS, from_toml, read_config
from canter.workers.ray.setting import Ray

_TABLES = (*ALGORITHMS, "algorithm", "network", "trainer")
_BUDGETS = {"total_steps": "steps", "total_time": "time"}
_PEEKED_AT = ("config", "algo", "resume", "out", "start_from", "env_kwargs")


@dataclass(frozen=True, kw_only=True)
class SharedFlags:
    """The flags that both commands have, beside those of `Run`."""

    algo: str = "ppo"
    """ppo, dqn, sac, td3, bc, iql, or your own as file.py:Name. With --time and none of its flags, canter chooses."""
    config: str | None = None
    """A TOML file of any of these settings. Flags override it."""
    ray: bool = False
    """Run the --workers as Ray actors."""
    ray_address: str | None = None
    """The Ray cluster to use. By default RAY_ADDRESS, or else a local session."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def folder_name(name: str) -> str:
    """For an env or an algorithm. Its file is part of it, since many files have a `make_env`."""
    source, _, thing = name.rpartition(":")
    file = Path(source).resolve()
    if source.endswith(".py"):
        source = str(file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file.name)[:-3]
    return re.sub(r"[^\w.-]+", "-", f"{source}-{thing}" if source else thing)


def among(given: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(kind) if field.name in given]
    return {name: tuple(given[name]) if isinstance(given[name], list) else given[name] for name in names}


def given_algorithm(algo: str, given: Mapping[str, Any]) -> Any:
    kind: Any = find_algorithm(algo)
    for field in dataclasses.fields(kind):
        if field.init and field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{kind.__name__} has no default for {field.name}. Give it one, or set it with its flag.")
    return kind(**among(given, kind))


def run_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `Run` among those given."""
    settings = among(given, Run)
    if given.get("ray") or given.get("ray_address"):
        settings["workers"] = Ray(given.get("workers") or usable_cores(), given.get("ray_address"))
    return settings


def given_settings(
    argv: Sequence[str],
    kind: type[SharedFlags],
    command: str,
    stored_algo: Callable[[Mapping[str, Any]], str | None] = lambda known: None,
) -> dict[str, Any]:
    """Every setting that a flag or the settings file gives, and no default. It has `algo` if that is implied.

    Args:
        stored_algo: Given the first few settings, gives the algorithm of a run that they name, if they name one.
    """
    argv = [re.sub(r"^--total[-_](steps|time)\b", r"--\1", word) for word in argv]
    of_command, of_run = flags_of(kind), flags_of(Run)
    of_command = {"env": of_run["env"]._replace(positional=True, default=None)} | of_command
    of_run = {name: flag for name, flag in of_run.items() if name not in (*of_command, "total_steps", "total_time")}
    early = peek({name: flag for name, flag in (of_command | of_run).items() if name in _PEEKED_AT}, argv)
    if argv and not argv[0].startswith("-"):
        early["env"] = argv[0]
    path = early.get("config")
    in_file = read_config(path, _TABLES) if path else {}
    tables, lacks = [name for name in ALGORITHMS if f"[{name}]" in in_file], in_file.pop(LACKS, [])
    in_file = {_BUDGETS.get(name, name): value for name, value in in_file.items() if name[:1] != "["}
    algo = (in_file | early).get("algo") or next(iter(tables), None)
    is_named = algo is not None
    if algo is None and not {"-h", "--help"} & set(argv):
        algo = stored_algo(in_file | early)
    algorithm = find_algorithm(algo := str(algo or "ppo"))
    algo = algo if ":" in algo else algo.lower()
    if issubclass(algorithm, OfflineAlgorithm):  # Its steps are updates.
        argv = [re.sub(r"^--updates\b", "--steps", word) for word in argv]
    if len(tables) > 1 or not all(issubclass(algorithm, ALGORITHMS[table]) for table in tables):
        raise UsageError(f"{path} has settings for {' and '.join(tables)}, but the algorithm is {algo}.")

    sections = {"options": of_command, "algorithm": flags_of(algorithm), "network": flags_of(algorithm.default_network)}
    sections["run"] = of_run
    for name in sections["algorithm"].keys() & (of_command | sections["network"] | of_run).keys():
        raise UsageError(f"{algorithm.__name__} cannot have a setting called {name}, since canter {command} has one.")
    flags = {name: flag for section in sections.values() for name, flag in section.items()}
    given = parse_flags(sections, argv, command, kind.__doc__, partial(_refuse_others_name, flags, algo))
    for name in lacks:
        table, _, key = str(name).partition(".")
        if table not in given or (key and key not in given[table]):
            raise UsageError(
                f"{path} describes a run with {name}, which a file cannot hold. Give that too, with its flag or in "
                f"Python. To go without it, take it out of the file's {LACKS}."
            )
    for flag, replaced in (("seeds", "seed"), ("seed", "seeds")):
        if flag in given:
            in_file.pop(replaced, None)
    for name, value in in_file.items():
        if name not in flags or name == "config":
            _refuse_others_name(flags, algo, name)
            raise UsageError(f"{path}: there is no setting {name!r}.{suggest(name, flags.keys() - {name})}")
        value = _from_file(str(path), flags[name], value)
        given[name] = value | given.get(name, {}) if flags[name].kind is dict else given.get(name, value)
    return given | ({"algo": algo} if is_named or given.keys() & sections["algorithm"].keys() else {})


def _from_file(path: str, flag: Flag, value: Any) -> Any:
    """A value from a settings file, as its flag would give it. Numbers are checked by the classes that take them."""
    if flag.kind is dict:
        if not isinstance(value, dict):
            raise UsageError(f"{path}: {flag.name} must be a table, as in [{flag.name}], not {value!r}.")
        return {key: from_toml(entry) for key, entry in value.items()}
    if flag.optional and value == "None":
        return None
    if flag.several:
        if isinstance(value, str) and flag.kind is not str:
            raise UsageError(f"{path}: {flag.name} must be a list without quotes, as in [64, 64], not {value!r}.")
        each = flag._replace(several=False, optional=False)
        return [_from_file(path, each, one) for one in (value if isinstance(value, list) else [value])]
    if flag.kind is str and not isinstance(value, str) and flag.name != "time":
        raise UsageError(f"{path}: {flag.name} must be text in quotes, not {value!r}.")
    if flag.kind is bool:
        require_choice(f"{path}: {flag.name}", value, (False, True))
    return whole(value) if flag.kind is int else value


def _refuse_others_name(flags: Mapping[str, Flag], algo: str, name: str) -> None:
    """Says what to write for a name that another library or another algorithm uses."""
    if OTHER_NAMES.get(name) in flags:
        ours = flags[OTHER_NAMES[name]]
        raise UsageError(f"{algo} has no setting {name}. Did you mean {ours.name} ({ours.spelling})?")
    if owners := [other for other, kind in ALGORITHMS.items() if name in flags_of(kind)]:
        raise UsageError(f"{name} is a setting of {' or '.join(owners)}, not of {algo}. Choose with --algo.")
