"""`canter report`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.cli.flags import POSITIONAL, parse
from canter.report.page import write_report


@dataclass(frozen=True, kw_only=True)
class Command:
    """Write one self-contained HTML page about a run, which may still be going."""

    run: str = field(metadata=POSITIONAL)
    """The run's folder. The page is report.html inside it."""
    json: bool = False
    """Print the result as one JSON object, and all else to standard error."""


def run(argv: list[str]) -> tuple[int, dict[str, Any]]:
    page = write_report(Path(parse(Command, argv, "report").run).expanduser())
    print(f"Wrote {page}")
    return 0, {"report": str(page)}
