"""The flags of `canter train`: its own, then those of the algorithm, the network and the run."""

import dataclasses
import inspect
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro

from canter.cli.parsing import flag_names, flag_value, parse, parse_pairs, read_config
from canter.errors import UsageError, require_choice, suggest, whole
from canter.learn.catalogue import ALGORITHMS
from canter.nets.network import Network
from canter.train.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Command:
    """Train an agent. The algorithm's flags below are those of --algo."""

    env: tyro.conf.Positional[str | None] = None
    """A registered id, module:thing or file.py:thing."""
    algo: Literal["ppo", "dqn", "sac"] = "ppo"
    """The algorithm."""
    steps: float = 1_000_000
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


def field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "encoder"]


def given_settings(argv: Sequence[str], stored_algo: str | None = None) -> dict[str, Any]:
    """Every setting that a flag or the settings file gives, and no default."""
    path = flag_value(argv, "--config")
    given = read_config(path, (*ALGORITHMS, "algorithm", "network", "trainer")) if path else {}
    tables = [name for name in ALGORITHMS if f"[{name}]" in given]
    given = {name: value for name, value in given.items() if not name.startswith("[")}
    algo = flag_value(argv, "--algo") or given.get("algo") or next(iter(tables), stored_algo or "ppo")
    require_choice("algo", algo := str(algo).lower(), ALGORITHMS)
    if tables not in ([], [algo]):
        raise UsageError(f"{path} has settings for {' and '.join(tables)}, but the algorithm is {algo}.")
    flags = _flags(algo)
    known = field_names(flags)
    for name in [*given, *flag_names(argv)]:
        owners = [other for other, kind in ALGORITHMS.items() if name in field_names(kind)]
        if name not in known and owners:
            raise UsageError(f"{name} is a setting of {' and '.join(owners)}, not of {algo}. Choose with --algo.")
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"{path}: there is no setting {name!r}.{suggest(name, known)}")
        given[name] = _from_file(str(path), name, value, flags)
    parsed = parse(flags, argv, "train")
    typed = {name: getattr(parsed, name) for name in flag_names(argv) | ({"env"} if parsed.env else set())}
    env_kwargs = given.pop("env_kwargs", {}) | parse_pairs(typed.pop("env_kwargs", ()))
    return given | typed | {"algo": algo} | ({"env_kwargs": env_kwargs} if env_kwargs else {})


def _flags(algo: str) -> Any:
    """One flat dataclass, so that flags need no prefixes. Each field keeps its docstring as its help."""
    algorithm = ALGORITHMS[algo]
    fields = []
    for source in (Command(), algorithm(), algorithm.default_network, Settings()):
        types = typing.get_type_hints(type(source), include_extras=True)
        for name in field_names(source):
            described = Annotated[types[name], tyro.conf.arg(help=_docstring(type(source), name))]  # type: ignore[valid-type]
            fields.append((name, described, dataclasses.field(default=getattr(source, name))))
    return dataclasses.make_dataclass("Train", fields, namespace={"__doc__": Command.__doc__}, frozen=True)


def _docstring(kind: type[Network], name: str) -> str:
    return inspect.getsource(kind).partition(f"\n    {name}: ")[2].split('"""')[1]


def _from_file(path: str, name: str, value: Any, flags: Any) -> Any:
    """Checks the command's own settings. The others are checked by the classes that take them."""
    if name == "env_kwargs":
        if not isinstance(value, dict):
            raise UsageError(f"{path}: env_kwargs must be a table, as in [env_kwargs], not {value!r}.")
    elif name in ("env", "out", "eval_env", "device", "video", "ray_address") and not isinstance(value, str):
        raise UsageError(f"{path}: {name} must be text in quotes, not {value!r}.")
    elif isinstance(getattr(flags, name), bool):
        require_choice(f"{path}: {name}", value, (False, True))
    return whole(value)
