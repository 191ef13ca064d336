"""`canter play`. It needs no JAX."""

import contextlib
import dataclasses
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces
from rich.console import Console
from rich.text import Text

from canter.cli.evaluate import introduce
from canter.cli.flags import POSITIONAL, parse
from canter.cli.video import as_frame
from canter.data.group import Agent
from canter.data.ragged import Array
from canter.envs.observation_writer import mask_of
from canter.errors import UsageError
from canter.score.players import Players
from canter.store.checkpoint import BEST, Checkpoint
from canter.store.policies import checkpoint_with
from canter.store.recall import recall_run
from canter.store.run import Run

_MOST_COLUMNS = 56


@dataclass(frozen=True, kw_only=True)
class Command:
    """Play one game against a stored policy, in a turn-based PettingZoo env with Discrete actions. Type q to stop."""

    run: str = field(metadata=POSITIONAL)
    """A run's folder, which means its best policy, or a checkpoint file."""
    seat: str | None = None
    """The agent that you play, also written --as. By default the first."""
    env: str | None = None
    """The env that the run was trained on, unless that was a registered id."""
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Arguments for the env, over the stored ones."""
    latest: bool = False
    """From a folder, take the last weights and not the best."""
    seed: int | None = None
    """Decides the deal, and any moves that the policy samples. By default each game has a new one."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    command = parse(
        Command, [word.replace("--as", "--seat") if word.partition("=")[0] == "--as" else word for word in argv], "play"
    )
    stored = recall_run(Checkpoint(command.run), env=command.env, env_kwargs=command.env_kwargs)
    checkpoint = checkpoint_with(command.run, (), command.latest)
    players = Players.stored(checkpoint, {})
    seat = command.seat or next(iter(players.default_lineup))
    if seat not in players.default_lineup:
        raise UsageError(f"The game's agents are {list(players.default_lineup)}, and not {seat!r}.")
    with contextlib.closing(_open(stored)) as env:
        introduce(checkpoint, "best" if checkpoint.path.name == BEST else "stored")
        del checkpoint  # On Windows, a file that stays open cannot be replaced by its run.
        returns = _play(env, players, seat, secrets.randbits(31) if command.seed is None else command.seed)
    if returns is not None:
        ours, best = returns[seat], max((value for agent, value in returns.items() if agent != seat), default=0.0)
        outcome = "You win." if ours > best else "You lose." if ours < best else "It is a draw."
        print(outcome, ", ".join(f"{agent}: {value:g}" for agent, value in returns.items()))
    return 0, {"returns": returns}


def _open(run: Run) -> Any:
    """The env, drawing as text if it can, and otherwise as an image."""
    with contextlib.closing(plain := run.factories()[0]()):
        metadata = getattr(plain, "metadata", {})
        if not hasattr(plain, "agent_iter"):
            raise UsageError("canter play needs a PettingZoo env in which agents take turns.")
        if not all(isinstance(plain.action_space(agent), spaces.Discrete) for agent in plain.possible_agents):
            raise UsageError("canter play needs Discrete actions, so that a move can be typed as a number.")
    for mode in [mode for mode in ("ansi", "rgb_array", "human") if mode in metadata.get("render_modes", ())][:1]:
        return dataclasses.replace(run, env_kwargs={**run.env_kwargs, "render_mode": mode}).factories()[0]()
    raise UsageError(
        "canter play needs an env that draws itself: list 'ansi' or 'rgb_array' in its metadata['render_modes']."
    )


def _play(env: Any, players: Players, seat: str, seed: int) -> dict[str, float] | None:
    """Each agent's return, or None if the person stops."""
    env.reset(seed=seed)
    returns, memories, rng = (
        dict.fromkeys(map(str, env.possible_agents), 0.0),
        dict[Agent, Any](),
        np.random.default_rng(seed),
    )
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, info = env.last()
        returns[str(agent)] += float(reward)
        if terminated or truncated:
            if str(agent) == seat:
                _show(env.render())
            env.step(None)
            continue
        mask, space = mask_of(env, agent, obs, info), env.action_space(agent)
        if str(agent) == seat:
            _show(env.render())
            action = _ask((np.flatnonzero(np.ones(space.n) if mask is None else mask) + space.start).tolist())
            if action is None:
                return None
        else:
            stored: Any = players.named(players.default_lineup[str(agent)])
            policy = stored.with_options(rng=rng)
            action, memories[agent] = policy.act(obs, memories.get(agent), mask=mask if policy.needs_mask else None)
            # In a game that hides things, the move may be one of them.
            print(f"{agent} plays {action}." if policy.deterministic else f"{agent} has moved.")
        env.step(action)
    return returns


def _ask(legal: list[int]) -> int | None:
    while True:
        try:
            word = input(f"Your move ({' '.join(map(str, legal))}): ").strip()
        except EOFError:
            return None
        if word.lower() in ("q", "quit"):
            return None
        if word in map(str, legal):
            return int(word)
        print(f"{word!r} is not a legal move.")


def _show(drawn: Any) -> None:
    """An env that prints or opens a window itself gives None."""
    if isinstance(drawn, str):
        print(drawn)
    elif drawn is not None:
        console = Console()
        console.print(
            _as_text(
                as_frame(drawn, "canter play cannot show this env:"),
                min(console.width, _MOST_COLUMNS),
                console.color_system is not None,
            )
        )


def _as_text(frame: Array, columns: int, has_colour: bool) -> Text:
    """Each character is two blocks of pixels, one above the other, or without colour their brightness."""
    columns = min(columns, frame.shape[1])
    rows = 2 * max(round(columns * frame.shape[0] / frame.shape[1] / 2), 1)
    blocks = frame.astype(np.float64)
    for axis, count in enumerate((rows, columns)):
        starts = np.arange(count) * frame.shape[axis] // count
        sizes = np.maximum(np.diff(starts, append=frame.shape[axis]), 1)
        blocks = np.add.reduceat(blocks, starts, axis) / np.expand_dims(sizes, (1 - axis, 2))
    text = Text()
    for upper, lower in blocks.astype(int).reshape(-1, 2, columns, 3).tolist():
        for above, below in zip(upper, lower, strict=True):
            if has_colour:
                text.append("▀", "rgb({},{},{}) on rgb({},{},{})".format(*above, *below))
            else:
                text.append(" .:-=+*#%@"[sum(above + below) * 10 // (6 * 256)])
        text.append("\n")
    return text
