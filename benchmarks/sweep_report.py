"""The table and the pictures of a sweep, from its finished run folders."""

from __future__ import annotations

import csv
import json
import math
import sys
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

if TYPE_CHECKING:
    from sweep import Job

DEFAULT_METRICS = ["eval_return", "strategies.dqn.sharpe", "win_rate", "train_seconds"]
CURVES = ["greedy_return", "episodic_return"]  # the first that metrics.csv has is drawn
QUANTILE = 0.975  # the upper end of a 95% interval
WHOLE_FROM = 1000  # a figure this large is written without decimals
ONE_DECIMAL_FROM = 20
TINY = 0.1  # figures below this are written with two significant digits
CURVE_POINTS = 41
LABEL_WIDTH = 40  # characters in each line of a variant's name
FRAME_INCHES = 1.3  # the height of plot.png without its rows
ROW_INCHES = 0.5
SEED_OFFSET = 0.2  # rows between a mean and the dots of its seeds
LAST_ROW_MARGIN = 0.6  # rows below the last mean, which leave room for its dots

Numbers = dict[str, float]  # a run's results, with nested keys joined by dots


def flatten(tree: dict[str, object], prefix: str = "") -> Numbers:
    """The numbers at any depth of a dict, with nested keys joined by dots."""
    flat: Numbers = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            flat[prefix + key] = float(value)
    return flat


def read_results(folder: Path) -> Numbers:
    """The numbers in a run's results.json."""
    return flatten(json.loads((folder / "results.json").read_bytes()))


def mean_and_margin(values: list[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval (Student's t over seeds)."""
    mean = float(np.mean(values)) if values else math.nan
    if len(values) < 2:
        return mean, math.nan
    return mean, float(stats.t.ppf(QUANTILE, len(values) - 1) * stats.sem(values))


def format_for(values: list[float], mean: float) -> str:
    """A number format with as many digits as figures of this size need."""
    if 0 < max(map(abs, values)) < TINY:
        return ".2g"
    if abs(mean) >= WHOLE_FROM:
        return ",.0f"
    if abs(mean) >= ONE_DECIMAL_FROM:
        return ".1f"
    return ".2f"


def cell(values: list[float]) -> str:
    """The table's entry for one metric: its mean, margin and range over the seeds."""
    if not values:
        return "-"
    mean, margin = mean_and_margin(values)
    digits = format_for(values, mean)
    if len(values) == 1:
        return f"{mean:{digits}}"
    extremes = f"{min(values):{digits}} to {max(values):{digits}}"
    return f"{mean:{digits}} +/- {margin:{digits}} ({extremes})"


def welch_margin(values: list[float], rivals: list[float]) -> float:
    """Half the width of the 95% interval for the difference of two independent means."""
    counts = np.array([len(values), len(rivals)])
    variances = np.array([np.var(values, ddof=1), np.var(rivals, ddof=1)]) / counts  # of the means
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return stats.t.ppf(QUANTILE, freedom) * math.sqrt(variances.sum())


def difference(values: list[float], rivals: list[float]) -> str:
    """The lead in the mean, and Welch's 95% interval: a seed means nothing across two scripts."""
    if not (values and rivals):
        return "-"
    lead = np.mean(values) - np.mean(rivals)
    digits = "+,.0f" if abs(lead) >= WHOLE_FROM else "+.3g"
    if min(len(values), len(rivals)) < 2:
        return f"{lead:{digits}}"
    margin = welch_margin(values, rivals)
    if abs(lead) + margin >= WHOLE_FROM:
        digits = "+,.0f"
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


def shared_curve(runs: list[Job]) -> str | None:
    """The first of CURVES that every run has logged, if there is one."""
    for key in CURVES:
        if all(len(read_curve(run.folder, key)) for run in runs):
            return key
    return None


def draw_curves(groups: dict[str, list[Job]], path: Path) -> None:
    """Draw each variant's learning curve, with a band from its lowest seed to its highest."""
    runs = [run for group in groups.values() for run in group]
    key = shared_curve(runs)
    if key is None:
        return
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for variant, group in groups.items():
        curves = [read_curve(run.folder, key) for run in group]
        first_step = min(curve[0, 0] for curve in curves)
        last_step = max(curve[-1, 0] for curve in curves)
        edges = np.linspace(first_step, last_step, CURVE_POINTS)
        seeds = np.array([on_grid(curve, edges) for curve in curves])  # (seeds, CURVE_POINTS)
        (line,) = axes.plot(edges, seeds.mean(axis=0), label=variant)
        band = seeds.min(axis=0), seeds.max(axis=0)
        axes.fill_between(edges, *band, color=line.get_color(), alpha=0.2, lw=0)
    labels = [textwrap.fill(variant, LABEL_WIDTH) for variant in groups]
    for text in axes.legend(axes.lines, labels).get_texts():
        text.set_parse_math(False)
    axes.set(xlabel="step", ylabel=key, title="The mean over seeds, and their range")
    axes.grid(alpha=0.3)
    figure.savefig(path)


def draw_scores(scores: dict[str, list[float]], metric: str, path: Path) -> None:
    """Draw a row for each variant, with its mean, its 95% interval and a dot for each seed."""
    height = FRAME_INCHES + ROW_INCHES * len(scores)
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    for y, values in enumerate(scores.values()):
        mean, margin = mean_and_margin(values)
        axes.plot(values, [y + SEED_OFFSET] * len(values), ".", color="grey", alpha=0.6)
        axes.errorbar(mean, y, xerr=margin, fmt="o", color="C0", capsize=4)
    labels = [textwrap.fill(variant, LABEL_WIDTH) for variant in scores]
    axes.set_yticks(range(len(scores)), labels, parse_math=False)
    bottom = len(scores) - 1 + LAST_ROW_MARGIN
    axes.set(xlabel=f"{metric}: mean, 95% interval, each seed", ylim=(bottom, -0.5))
    axes.grid(axis="x", alpha=0.3)
    figure.savefig(path)


def choose_metrics(asked: list[str] | None, keys: list[str]) -> list[str]:
    """The table's metrics: those asked for, or else the usual ones, or else the first key."""
    usual = [key for key in DEFAULT_METRICS if key in keys]
    metrics = asked or usual or keys[:1]
    for metric in metrics:
        if metric not in keys:
            sys.exit(f"error: results.json has no {metric}; it has {', '.join(keys)}")
    return metrics


def write_runs(runs: list[Job], numbers: dict[Path, Numbers], keys: list[str], path: Path) -> None:
    """Write a CSV file with a row for each run and a column for each of its numbers."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["variant", "seed", *keys])
        writer.writeheader()
        for run in runs:
            writer.writerow({"variant": run.variant, "seed": run.seed, **numbers[run.folder]})


def column(runs: list[Job], metric: str, numbers: dict[Path, Numbers]) -> list[float]:
    """One metric's value in each of the runs that has it."""
    results = [numbers[run.folder] for run in runs]
    return [each[metric] for each in results if metric in each]


def by_variant(runs: list[Job], numbers: dict[Path, Numbers]) -> dict[str, list[Job]]:
    """The runs of each row of the table. Runs on simulated data get a marked row of their own."""
    groups: dict[str, list[Job]] = {}
    for run in runs:
        mark = " (SIMULATED)" if numbers[run.folder].get("simulated") else ""
        groups.setdefault(run.variant + mark, []).append(run)
    return groups


def table_of(runs: list[Job], metrics: list[str], numbers: dict[Path, Numbers]) -> str:
    """A Markdown table with a row for each variant, and the lines that explain it."""
    compared = any(run.rival for run in runs)
    header = ["variant", "seeds", *metrics]
    if compared:
        header.append("difference")
    table = [header, ["---"] * len(header)]
    for variant, group in by_variant(runs, numbers).items():
        row = [variant.replace("|", r"\|"), str(len(group))]
        for metric in metrics:
            row.append(cell(column(group, metric, numbers)))
        if compared:
            rivals = [run for run in runs if run.variant == group[0].rival]
            scores = column(group, metrics[0], numbers)
            rival_scores = column(rivals, metrics[0], numbers)
            row.append(difference(scores, rival_scores))
        table.append(row)
    text = "".join(f"| {' | '.join(row)} |\n" for row in table)
    text += "\nMean +/- half of the 95% interval over seeds (lowest to highest).\n"
    if compared:
        text += f"The difference is in {metrics[0]}, from the first script, with a 95% interval.\n"
        text += "Where that includes 0, these seeds do not tell the two apart.\n"
    return text


def report(jobs: list[Job], args: Namespace) -> None:
    """Write runs.csv, the two pictures and table.md from the finished jobs, and print the table."""
    runs = [job for job in jobs if job.finished]
    numbers = {run.folder: read_results(run.folder) for run in runs}
    keys = list(dict.fromkeys(key for results in numbers.values() for key in results))
    metrics = choose_metrics(args.metric, keys)
    write_runs(runs, numbers, keys, args.out / "runs.csv")

    groups = by_variant(runs, numbers)
    scores = {variant: column(group, metrics[0], numbers) for variant, group in groups.items()}
    draw_scores(scores, metrics[0], args.out / "plot.png")
    draw_curves(groups, args.out / "curves.png")

    text = table_of(runs, metrics, numbers)
    for job in jobs:
        if job not in runs:
            text += f"Left out, since it failed: {job.variant}, seed {job.seed}.\n"
    (args.out / "table.md").write_text(text, encoding="utf-8")
    print(text)
