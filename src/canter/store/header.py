"""The JSON in `run.json` and in a checkpoint. `docs/stored-runs.md` says what each entry means."""

from typing import Any, NotRequired, TypedDict


class Record(TypedDict):
    """What a run is. It is all of `run.json`, and the first part of a checkpoint's header."""

    run_id: str
    total_steps: int | None
    total_time: float | None
    env: dict[str, Any]
    eval_env: dict[str, Any] | None
    eval_env_kwargs: dict[str, str | None]
    eval_lineup: dict[str, str | None] | None
    start_from: str | None
    network: dict[str, Any]
    algorithm: dict[str, Any]
    settings: dict[str, Any]
    choices: dict[str, dict[str, Any]]
    unset: list[str]
    changes: list[dict[str, Any]]
    folder: str | None
    machine: dict[str, Any]
    versions: dict[str, str]


class Counters(TypedDict):
    """How far a run has come, and how its last episodes went."""

    steps: int
    agent_steps: int
    rounds: int
    episodes: int
    seconds: float
    span: dict[str, Any]
    recent: list[tuple[float, int]]
    recent_info: dict[str, list[float | None]]


class Attributes(TypedDict):
    """What `set_attr` and `call` have done to the training envs."""

    literals: dict[str, str | None]
    arrays: dict[str, tuple[str, Any]]
    calls: list[str]


class Header(Record):
    """A checkpoint's JSON."""

    lineage: dict[str, int]
    counters: Counters
    attributes: Attributes
    extensions: dict[str, Any]
    outcomes: dict[str, dict[str, Any]]
    has_matchmaker: bool
    deterministic: bool
    groups: list[dict[str, Any]]
    policies: list[dict[str, Any]]
    fixed_players: list[dict[str, Any]]
    is_best: bool | None
    best: NotRequired["Header"]
