"""`python -m benchmarks.chart` draws the README's chart from the tables in docs/benchmarks.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {
    "ppo-lunar": "PPO on LunarLander",
    "dqn-cartpole": "DQN on CartPole",
    "population-200": "PPO with 200 policies",
    "step-lunar": "Stepping 16 LunarLanders",
}
LEFT_OUT = ("canter.sb3.VecEnv", "EnvPool (C++ envs)")  # The first repeats canter; the second runs no Python env.

rows = re.findall(r"^\| (\S+) \| (.+?) \| ([\d,.]+) (.*?steps/s) \|", (DOCS / "benchmarks.md").read_text("utf-8"), re.M)
bars = {name: [row[1:] for row in rows if row[0] == name and row[1] not in LEFT_OUT] for name in PANELS}
with matplotlib.rc_context({"font.size": 9, "svg.hashsalt": "canter", "svg.fonttype": "none"}):
    figure = Figure((7, 3.9), layout="constrained")
    panels = figure.subplots(len(bars), height_ratios=list(map(len, bars.values())))
    for axes, (name, own) in zip(panels, bars.items(), strict=True):
        own.sort(key=lambda bar: float(bar[1].replace(",", "")))
        who, shown, units = zip(*own, strict=True)
        values = [float(text.replace(",", "")) for text in shown]
        colours = ["#c2571a" if contender.startswith("canter") else "#a9b1ba" for contender in who]
        axes.bar_label(axes.barh(who, values, color=colours), shown, padding=3)
        axes.set_title(f"{PANELS[name]}, {units[0]}", loc="left", fontsize=9, fontweight="bold", pad=3)
        axes.set(xticks=[], xlim=(0, 1.12 * values[-1]), frame_on=False)
        axes.tick_params(length=0)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
