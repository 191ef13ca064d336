"""The flags of `canter train`: its own, then those of the algorithm, the network and the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from canter.cli.config import from_file, parse_pairs, read_config
from canter.cli.flags import POSITIONAL, Flag, flag_names, flag_value, flags_of, is_on, parse_flags
from canter.errors import UsageError, suggest
from canter.learn.algorithm import OTHER_NAMES
from canter.learn.catalogue import ALGORITHMS, find_algorithm
from canter.train.settings import Settings

_TABLES = (*ALGORITHMS, "algorithm", "network", "trainer")
_TOTAL_STEPS = ("total_steps", "--total-steps", "--total_steps")


@dataclass(frozen=True, kw_only=True)
class Command:
    """Train an agent. The algorithm's flags below are those of --algo."""

    env: str | None = field(default=None, metadata=POSITIONAL)
    """A registered id, module:thing or file.py:thing."""
    algo: str = "ppo"
    """The algorithm: ppo, dqn, sac, td3, or a class of your own as file.py:Name."""
    steps: int = 1_000_000
    """The run's total of env steps, also with --resume."""
    out: str | None = None
    """The run's folder. By default a new one under runs/."""
    resume: bool = False
    """Carry on the run in --out, or else this env's latest under runs/, with its stored settings."""
    config: str | None = None
    """A TOML file of any of these settings. Flags override it."""
    env_kwargs: tuple[str, ...] = ()
    """Arguments for the env: KEY=VALUE pairs, or one JSON object."""
    eval_env: str | None = None
    """The env to evaluate on, if it is not the one trained on."""
    policy_per_agent: bool = False
    """Give every agent of a PettingZoo env a policy of its own."""
    workers: int | None = None
    """Worker processes. By default one per usable core. 0 runs the envs in this process."""
    ray: bool = False
    """Run the --workers as Ray actors."""
    ray_address: str | None = None
    """The Ray cluster to use. By default RAY_ADDRESS, or else a local session."""
    device: str | None = None
    """Where to learn: cpu, gpu or gpu:N. By default a GPU, if JAX has one."""
    video: str | None = None
    """Film the first episode of the final evaluation into this .mp4 or .gif file."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def given_settings(argv: Sequence[str], stored_algo: Callable[[str | None, str | None], str]) -> dict[str, Any]:
    """Every setting that a flag or the settings file gives, and no default but that of `algo`.

    Args:
        stored_algo: Gives the algorithm of the run to resume, from `out` and `env`.
    """
    argv = [_with_steps(word) for word in argv]
    path = flag_value(argv, "--config")
    in_file = {_with_steps(name): value for name, value in (read_config(path, _TABLES) if path else {}).items()}
    tables = [name for name in ALGORITHMS if f"[{name}]" in in_file]
    in_file = {name: value for name, value in in_file.items() if not name.startswith("[")}
    algo = flag_value(argv, "--algo") or in_file.get("algo") or next(iter(tables), None)
    if algo is None and is_on(argv, "resume", in_file.get("resume") is True) and not {"-h", "--help"} & set(argv):
        first = argv[0] if argv and not argv[0].startswith("-") else in_file.get("env")
        algo = stored_algo(flag_value(argv, "--out") or in_file.get("out"), first)
    algorithm = find_algorithm(algo := str(algo or "ppo"))
    algo = algo if ":" in algo else algo.lower()
    if len(tables) > 1 or not all(issubclass(algorithm, ALGORITHMS[table]) for table in tables):
        raise UsageError(f"{path} has settings for {' and '.join(tables)}, but the algorithm is {algo}.")
    sections = {
        "options": flags_of(Command),
        "algorithm": flags_of(algorithm),
        "network": flags_of(algorithm.default_network),
        "run": flags_of(Settings),
    }
    flags = {name: flag for section in sections.values() for name, flag in section.items()}
    if len(flags) < sum(map(len, sections.values())):
        taken = next(name for name in sections["algorithm"] if sum(name in own for own in sections.values()) > 1)
        raise UsageError(f"{algorithm.__name__} cannot have a setting called {taken}, since canter train has one.")
    for name in [*in_file, *flag_names(argv)]:
        _require_own(name, flags, algo)
    given = {}
    for name, value in in_file.items():
        if name not in flags or name == "config":
            raise UsageError(f"{path}: there is no setting {name!r}.{suggest(name, flags.keys() - {name})}")
        given[name] = from_file(str(path), flags[name], value)
    typed = parse_flags(sections, argv, "train", Command.__doc__)
    env_kwargs = given.pop("env_kwargs", {}) | parse_pairs(typed.pop("env_kwargs", ()))
    return given | typed | {"algo": algo} | ({"env_kwargs": env_kwargs} if env_kwargs else {})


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
