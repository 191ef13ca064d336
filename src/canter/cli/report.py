"""`canter report`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.cli.flags import POSITIONAL, parse
from canter.errors import UsageError
from canter.report.comparison import write_comparison
from canter.report.page import write_report
from canter.store.checkpoint import RUN


@dataclass(frozen=True, kw_only=True)
class Command:
    """Write one self-contained HTML page about a run, which may still be going, or compare several."""

    runs: tuple[str, ...] = field(metadata=POSITIONAL)
    """The runs' folders, or folders that hold runs. Runs that differ only in their seed are grouped."""
    out: str | None = None
    """The page. By default report.html in the folder that holds them all."""
    show: tuple[str, ...] = ()
    """Arguments of the env to show, though they hold text. By default those are hidden: they could be credentials."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    command = parse(Command, argv, "report")
    out = Path(command.out).expanduser() if command.out else None
    if out and out.suffix.lower() != ".html":
        raise UsageError(f"--out takes a file that ends in .html, not {out}.")
    named = [Path(name).expanduser() for name in command.runs]
    folders = list({folder.resolve(): folder for one in named for folder in _runs_in(one)}.values())
    page = (
        write_report(folders[0], out, command.show)
        if len(folders) == 1
        else write_comparison(folders, out, command.show)
    )
    print(f"Wrote {page}")
    return 0, {"report": str(page)}


def _runs_in(folder: Path) -> list[Path]:
    """Itself, or else the runs up to two levels below it."""
    below = [] if (folder / RUN).exists() else [*folder.glob(f"*/{RUN}"), *folder.glob(f"*/*/{RUN}")]
    return sorted(run.parent for run in below) or [folder]
