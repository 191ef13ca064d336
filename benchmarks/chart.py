"""`python -m benchmarks.chart` draws the README's chart from the times to solve in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.solve import TASKS
from benchmarks.solving import PEER

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"canter": "#c2571a", PEER: "#a9b1ba"}

text = (DOCS / "benchmarks.md").read_text("utf-8")
rows = re.findall(r"^\| (solve-\S+) \| (.+?) \| ([\d.,]+) s \|.*?\|(.*)\|", text, re.M)
times = {(name, who): (float(seconds.replace(",", "")), notes) for name, who, seconds, notes in rows}
names = [name for name, who in times if who == PEER]
with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "canter", "svg.fonttype": "none"}):
    figure = Figure((7, 0.9 + 0.42 * len(names)), layout="constrained")
    for axes, name in zip(figure.subplots(len(names)), names, strict=True):
        for place, (who, colour) in enumerate(COLOURS.items()):
            seconds, notes = times[name, who]
            label = f"{'over ' * ('gave up' in notes and who == PEER)}{seconds:,.{seconds < 10:d}f} s"
            axes.bar_label(axes.barh(-place, seconds, color=colour, label=who), [label], padding=3)
        env = re.sub(r".*:MiniGrid-|-v\d+$", "", TASKS[name].env)
        axes.set_yticks([-0.5], [f"{env}, {TASKS[name].algorithm}"])
        axes.set(xticks=[], xlim=(0, 1.15 * axes.dataLim.xmax), frame_on=False)
        axes.tick_params(length=0)
    figure.suptitle(
        "Time to a good policy, with start-up. Each env has its own scale", x=0.01, ha="left", weight="bold"
    )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
