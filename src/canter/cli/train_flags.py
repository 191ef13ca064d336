"""The flags of `canter train` and `canter tune`: their own, then those of the algorithm, the network and the run."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from canter.cli.config import TABLE_FLAGS, from_file, parse_lineup, parse_pairs
from canter.cli.flags import Flag, flag_names, flag_value, flags_of, parse_flags
from canter.errors import UsageError, suggest
from canter.learn.algorithm import OTHER_NAMES
from canter.learn.catalogue import ALGORITHMS, find_algorithm
from canter.machine import usable_cores
from canter.store.settings_file import read_config
from canter.train.settings import Settings
from canter.workers.ray.setting import Ray

_TABLES = (*ALGORITHMS, "algorithm", "network", "trainer")
_TOTAL_STEPS = ("total_steps", "--total-steps", "--total_steps")


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """The flags that both commands have."""

    algo: str = "ppo"
    """The algorithm: ppo, dqn, sac, td3, or a class of your own as file.py:Name."""
    config: str | None = None
    """A TOML file of any of these settings. Flags override it."""
    env_kwargs: tuple[str, ...] = ()
    """Arguments for the env: KEY=VALUE pairs, or one JSON object."""
    eval_env: str | None = None
    """The env to evaluate on, if it is not the one trained on."""
    eval_env_kwargs: tuple[str, ...] = ()
    """Arguments for the env in evaluations, such as those for held-out data."""
    eval_lineup: tuple[str, ...] = ()
    """AGENT=POLICY pairs for evaluations. The policy can be "random"."""
    workers: int | None = None
    """Worker processes. By default one per usable core. 0 runs the envs in this process."""
    ray: bool = False
    """Run the --workers as Ray actors."""
    ray_address: str | None = None
    """The Ray cluster to use. By default RAY_ADDRESS, or else a local session."""
    device: str | None = None
    """Where to learn: cpu, gpu or gpu:N. By default a GPU, if JAX has one."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""

    @staticmethod
    def folder_prefix(name: str) -> str:
        return re.sub(r"[^\w.-]+", "-", name.rpartition(":")[2]) + "-"


def among(given: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}


def given_algorithm(algo: str, given: Mapping[str, Any]) -> Any:
    kind: Any = find_algorithm(algo)
    settings = algorithm_settings(given, kind)
    for field in dataclasses.fields(kind):
        if field.init and field.name not in settings and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{kind.__name__} has no default for {field.name}. Give it one, or set it with its flag.")
    return kind(**settings)


def algorithm_settings(given: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    return {name: tuple(own) if isinstance(own, list) else own for name, own in among(given, kind).items()}


def machinery(command: RunFlags, given: Mapping[str, Any]) -> dict[str, Any]:
    """What any run is told, be it new or resumed."""
    on_ray = command.ray or command.ray_address
    return {name: given.get(name) for name in TABLE_FLAGS} | {
        "eval_env": command.eval_env,
        "workers": Ray(command.workers or usable_cores(), command.ray_address) if on_ray else command.workers,
        "device": command.device,
    }


def given_settings(
    argv: Sequence[str],
    kind: type[RunFlags],
    command: str,
    stored_algo: Callable[[Sequence[str], Mapping[str, Any]], str | None] = lambda argv, in_file: None,
) -> dict[str, Any]:
    """Every setting that a flag or the settings file gives, and no default but that of `algo`.

    Args:
        stored_algo: Gives the algorithm of a run that `argv` or the file's settings name, if they name one.
    """
    argv = [_with_steps(word) for word in argv]
    path = flag_value(argv, "--config")
    in_file = {_with_steps(name): value for name, value in (read_config(path, _TABLES) if path else {}).items()}
    tables = [name for name in ALGORITHMS if f"[{name}]" in in_file]
    in_file = {name: value for name, value in in_file.items() if not name.startswith("[")}
    algo = flag_value(argv, "--algo") or in_file.get("algo") or next(iter(tables), None)
    if algo is None and not {"-h", "--help"} & set(argv):
        algo = stored_algo(argv, in_file)
    algorithm = find_algorithm(algo := str(algo or "ppo"))
    algo = algo if ":" in algo else algo.lower()
    if len(tables) > 1 or not all(issubclass(algorithm, ALGORITHMS[table]) for table in tables):
        raise UsageError(f"{path} has settings for {' and '.join(tables)}, but the algorithm is {algo}.")
    sections = {
        "options": flags_of(kind),
        "algorithm": flags_of(algorithm),
        "network": flags_of(algorithm.default_network),
        "run": flags_of(Settings),
    }
    flags = {name: flag for section in sections.values() for name, flag in section.items()}
    if len(flags) < sum(map(len, sections.values())):
        taken = next(name for name in sections["algorithm"] if sum(name in own for own in sections.values()) > 1)
        raise UsageError(f"{algorithm.__name__} cannot have a setting called {taken}, since canter {command} has one.")
    for name in [*in_file, *flag_names(argv)]:
        _require_own(name, flags, algo)
    given = {}
    for name, value in in_file.items():
        if name not in flags or name == "config":
            raise UsageError(f"{path}: there is no setting {name!r}.{suggest(name, flags.keys() - {name})}")
        given[name] = from_file(str(path), flags[name], value)
    typed = parse_flags(sections, argv, command, kind.__doc__)
    for name in TABLE_FLAGS:
        words = typed.pop(name, ())
        pairs = parse_lineup(words) if name == "eval_lineup" else parse_pairs(words, flags[name].spelling)
        typed |= {name: table} if (table := given.pop(name, {}) | pairs) else {}
    return given | typed | {"algo": algo}


def _with_steps(word: str) -> str:
    """`Trainer` calls the run's total `total_steps`, and the command `steps`."""
    name, equals, value = word.partition("=")
    return name.replace("total-", "").replace("total_", "") + equals + value if name in _TOTAL_STEPS else word


def _require_own(name: str, flags: Mapping[str, Flag], algo: str) -> None:
    """Refuses a name that another library or another algorithm uses, and says what to write."""
    if name in flags:
        return
    if OTHER_NAMES.get(name) in flags:
        ours = flags[OTHER_NAMES[name]]
        raise UsageError(f"{algo} has no setting {name}. Did you mean {ours.name} ({ours.spelling})?")
    if owners := [other for other, kind in ALGORITHMS.items() if name in kind.__dataclass_fields__]:
        raise UsageError(f"{name} is a setting of {' and '.join(owners)}, not of {algo}. Choose with --algo.")
