"""Wins against steps and hours of live play, from run folders of dqn_hollow_knight.py.

    python benchmarks/hollow_knight_curve.py runs/wins/*/seed-? --out wins.png

A line is the share of a run's last 20 training fights that it won, while still exploring. The dot
at its end is the final greedy score. Runs with the same budget have the same colour.
"""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from dqn_hollow_knight import STEP_SECONDS

STEPS_AN_HOUR = 3600 / STEP_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="finished run folders")
    parser.add_argument("--out", type=Path, default=Path("wins.png"))
    args = parser.parse_args()
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes, colours = figure.subplots(), dict[int, str]()
    for run in args.runs:
        fights = pd.read_csv(run / "metrics.csv").dropna(subset="won")
        results = json.loads((run / "results.json").read_bytes())
        steps = results["steps"]
        label = None if steps in colours else f"a budget of {steps:,} steps"
        colour = colours.setdefault(steps, f"C{len(colours)}")
        axes.plot(fights.step, 100 * fights.won.rolling(20).mean(), color=colour, label=label)
        axes.plot(steps, 100 * results["win_rate"], "o", color=colour)
    axes.plot([], "o", color="grey", label="the final greedy fights")
    axes.set(xlabel="steps", ylabel="% won of the last 20 fights", xlim=0, ylim=(-3, 103))
    hours = (lambda steps: steps / STEPS_AN_HOUR, lambda hours: hours * STEPS_AN_HOUR)
    axes.secondary_xaxis("top", functions=hours).set_xlabel("hours of live play, without restarts")
    axes.legend(loc="upper left")
    axes.grid(alpha=0.3)
    figure.savefig(args.out)


if __name__ == "__main__":
    main()
