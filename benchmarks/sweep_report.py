"""The table and the pictures of a sweep, from its finished run folders."""

import csv
import json
import math
import sys
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

DEFAULT_METRICS = ["eval_return", "strategies.dqn.sharpe", "win_rate", "train_seconds"]
CURVES = ["greedy_return", "episodic_return"]  # the first that metrics.csv has is drawn


def read_results(folder: Path) -> dict[str, float]:
    """The numbers in a run's results.json, nested keys joined with dots."""

    def flatten(tree: dict[str, Any], prefix: str) -> dict[str, float]:
        flat: dict[str, float] = {}
        for key, value in tree.items():
            if isinstance(value, dict):
                flat |= flatten(value, f"{prefix}{key}.")
            elif isinstance(value, int | float):
                flat[prefix + key] = float(value)
        return flat

    return flatten(json.loads((folder / "results.json").read_bytes()), "")


def mean_and_margin(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval (Student's t over seeds)."""
    mean = float(np.mean(values)) if values else math.nan
    if len(values) < 2:
        return mean, math.nan
    return mean, float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


def cell(values: list[float]) -> str:
    if not values:
        return "-"
    mean, margin = mean_and_margin(values)
    digits = ",.0f" if abs(mean) >= 1000 else ".1f" if abs(mean) >= 20 else ".2f"
    if 0 < max(map(abs, values)) < 0.1:
        digits = ".2g"
    if len(values) == 1:
        return f"{mean:{digits}}"
    return (
        f"{mean:{digits}} +/- {margin:{digits}} ({min(values):{digits}} to {max(values):{digits}})"
    )


def difference(values: list[float], rivals: list[float]) -> str:
    """The lead in the mean, and Welch's 95% interval: a seed means nothing across two scripts."""
    if not (values and rivals):
        return "-"
    lead = np.mean(values) - np.mean(rivals)
    digits = "+,.0f" if abs(lead) >= 1000 else "+.3g"
    if min(len(values), len(rivals)) < 2:
        return f"{lead:{digits}}"
    counts, margin = np.array([len(values), len(rivals)]), 0.0
    squares = np.array([np.var(values, ddof=1), np.var(rivals, ddof=1)]) / counts
    if squares.any():
        freedom = squares.sum() ** 2 / (squares**2 / (counts - 1)).sum()
        margin = stats.t.ppf(0.975, freedom) * math.sqrt(squares.sum())
    digits = "+,.0f" if abs(lead) + margin >= 1000 else digits
    return f"{lead:{digits}} ({lead - margin:{digits}} to {lead + margin:{digits}})"


def read_curve(folder: Path, column: str) -> np.ndarray:
    """The (step, value) points of one column of metrics.csv, which may be none."""
    path = folder / "metrics.csv"
    rows = csv.DictReader(path.read_text("utf-8").splitlines() if path.is_file() else [])
    points = [(row["step"], row[column]) for row in rows if row.get(column)]
    return np.array(points, float).reshape(-1, 2)


def on_grid(curve: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """A curve at the edges, from its mean in each span. A stopped run keeps its last value."""
    spans = np.searchsorted(edges, curve[:, 0])
    means = np.array([curve[spans == span].mean(axis=0) for span in np.unique(spans)])
    return np.interp(edges, *means.T)


def draw_curves(groups: dict[str, list], path: Path) -> None:
    runs = [run for group in groups.values() for run in group]
    drawn = [key for key in CURVES if all(len(read_curve(run.folder, key)) for run in runs)]
    if not drawn:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for variant, group in groups.items():
        curves = [read_curve(run.folder, drawn[0]) for run in group]
        edges = np.linspace(min(c[0, 0] for c in curves), max(c[-1, 0] for c in curves), 41)
        seeds = np.array([on_grid(curve, edges) for curve in curves])
        axes.plot(edges, seeds.mean(axis=0), label=variant)
        band = seeds.min(axis=0), seeds.max(axis=0)
        axes.fill_between(edges, *band, color=axes.lines[-1].get_color(), alpha=0.2, lw=0)
    for text in axes.legend(axes.lines, [textwrap.fill(each, 40) for each in groups]).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="step", ylabel=drawn[0], title="The mean over seeds, and their range")
    axes.grid(alpha=0.3)
    figure.savefig(path)


def draw_scores(scores: dict[str, list[float]], metric: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.3 + 0.5 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for y, values in enumerate(scores.values()):
        mean, margin = mean_and_margin(values)
        axes.plot(values, [y + 0.2] * len(values), ".", color="grey", alpha=0.6)
        axes.errorbar(mean, y, xerr=margin, fmt="o", color="C0", capsize=4)
    labels = [textwrap.fill(variant, 40) for variant in scores]
    axes.set_yticks(range(len(scores)), labels, parse_math=False)
    axes.set(xlabel=f"{metric}: mean, 95% interval, each seed", ylim=(len(scores) - 0.4, -0.5))
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path)


def report(jobs: list, args: Namespace) -> None:
    runs, out = [job for job in jobs if job.finished], args.out
    numbers = {run.folder: read_results(run.folder) for run in runs}
    keys = list(dict.fromkeys(key for results in numbers.values() for key in results))
    metrics = args.metric or [key for key in DEFAULT_METRICS if key in keys] or keys[:1]
    if unknown := [metric for metric in metrics if metric not in keys]:
        sys.exit(f"error: results.json has no {unknown[0]}; it has {', '.join(keys)}")
    with (out / "runs.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["variant", "seed", *keys])
        writer.writeheader()
        for run in runs:
            writer.writerow({"variant": run.variant, "seed": run.seed, **numbers[run.folder]})

    def column(group: list, metric: str) -> list[float]:
        return [numbers[run.folder][metric] for run in group if metric in numbers[run.folder]]

    groups: dict[str, list] = {}
    for run in runs:
        mark = " (SIMULATED)" if numbers[run.folder].get("simulated") else ""
        groups.setdefault(run.variant + mark, []).append(run)
    scores = {variant: column(group, metrics[0]) for variant, group in groups.items()}
    draw_scores(scores, metrics[0], out / "plot.png")
    draw_curves(groups, out / "curves.png")

    compared = any(run.rival for run in runs)
    table = [["variant", "seeds", *metrics, *["difference"] * compared]]
    table.append(["---"] * len(table[0]))
    for variant, group in groups.items():
        cells = [cell(column(group, metric)) for metric in metrics]
        rivals = column([run for run in runs if run.variant == group[0].rival], metrics[0])
        cells += [difference(scores[variant], rivals)] * compared
        table.append([variant.replace("|", r"\|"), str(len(group)), *cells])
    text = "".join(f"| {' | '.join(row)} |\n" for row in table)
    text += "\nMean +/- half of the 95% interval over seeds (lowest to highest).\n"
    if compared:
        text += f"The difference is in {metrics[0]}, from the first script, with a 95% interval.\n"
        text += "Where that includes 0, these seeds do not tell the two apart.\n"
    for job in (job for job in jobs if job not in runs):
        text += f"Left out, since it failed: {job.variant}, seed {job.seed}.\n"
    (out / "table.md").write_text(text, encoding="utf-8")
    print(text)
