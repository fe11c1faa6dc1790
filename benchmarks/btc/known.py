"""dqn_btc.py's verdict on made-up markets, where the right answer is known.

python -m benchmarks.btc.known signal   # does an honest column win?
python -m benchmarks.btc.known noise    # does a random walk?
python -m benchmarks.btc.known traps    # or one with impossible fills, or a leak?
python -m benchmarks.btc.known leaks    # does it notice columns that know the future?
"""

import argparse
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pandas as pd

import dqn_btc
from benchmarks.btc.common import DEFAULTS, parse_with_seeds, run_quietly
from rigs import btc_markets as markets
from rigs.btc_markets import walk

DRIFT = 0.002  # of the log price in a bar: up for even seeds, and down for odd ones
FEW_EPOCHS = 30  # enough to learn a trap that is as plain as these


class Case(NamedTuple):
    """A kind of market, and how the script is run on it."""

    candles: Callable[[int], pd.DataFrame]  # from a seed. Any extra column becomes an input
    epochs: int = DEFAULTS.epochs
    edit: Callable[[pd.DataFrame], pd.Series] | None = None  # one more line in `make_features`


def rising_or_falling(seed: int) -> pd.DataFrame:
    """A random walk with a drift, where holding or staying out wins by no skill."""
    return walk(3000, seed, drift=-DRIFT if seed % 2 else DRIFT)


def hourly_walk(seed: int) -> pd.DataFrame:
    """Nearly a year of random hours."""
    return walk(8000, seed, bar="h")


CHECKS = {
    "signal": {"an honest column": Case(lambda seed: markets.planted(3000, seed))},
    "noise": {"a walk that rises or falls": Case(rising_or_falling)},
    "traps": {
        "rounded prices": Case(lambda seed: markets.rounded(1500, seed), FEW_EPOCHS),
        "a thin market": Case(lambda seed: markets.thin(4000, seed)),
        "the day's range": Case(lambda seed: markets.with_day_range(hourly_walk(seed)), FEW_EPOCHS),
        "a label": Case(lambda seed: markets.with_label(walk(2400, seed))),
        "a swing low": Case(lambda seed: walk(2010, seed), FEW_EPOCHS, markets.swing_low),
        "a four-hour close": Case(hourly_walk, FEW_EPOCHS, markets.four_hour_close),
    },
}


def results_of(case: Case, seed: int) -> dqn_btc.Saved:
    """The results.json of a whole run on this seed's market."""
    candles = case.candles(seed)
    flags = [f"--seed={seed}", f"--epochs={case.epochs}"]
    flags += [f"--features={name}" for name in candles if name not in dqn_btc.COLUMNS]
    unedited = dqn_btc.make_features

    def make_features(bars: pd.DataFrame) -> pd.DataFrame:
        """The script's inputs, and the case's own."""
        features = unedited(bars)
        if case.edit:
            features["edit"] = case.edit(bars)
        return features

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("dqn_btc.make_features", make_features),
    ):
        data = f"{folder}/data.csv"
        candles.to_csv(data)
        run_quietly("--data", data, "--run-dir", folder, *flags)
        return json.loads(Path(folder, "results.json").read_bytes())


def count_wins(check: str, seeds: range) -> None:
    """Print how often each of the check's markets gave a win, and how often a suspect input."""
    for name, case in CHECKS[check].items():
        runs = pd.json_normalize([results_of(case, seed) for seed in seeds])
        suspect = runs.suspect_inputs.map(bool).sum()
        sharpe = runs["strategies.dqn.sharpe"].mean()
        print(
            f"{name}: {runs.beats_hold.sum()} wins and {suspect} suspect, of {len(runs)};",
            f"mean Sharpe {sharpe:.2f};",
            f"foresight {runs.foresight.min():.2f} to {runs.foresight.max():.2f}",
            flush=True,
        )


def count_suspects(seeds: range) -> None:
    """Print how often each column is suspect. That alone rules out a win, so nothing is trained."""
    counts: Counter[str] = Counter()
    for seed in seeds:
        hours = walk(2400, seed, bar="h")
        honest = {
            "honest: the price": hours.close,
            "honest: its trend": hours.close.pct_change(20),
            "honest: a new low": (hours.low == hours.low.rolling(5).min()).astype(int),
            "honest: the volume": hours.volume,
        }
        for name, column in (markets.leaks(hours) | honest).items():
            counts[name] += dqn_btc.foretells(column, hours.close.pct_change())
    print(f"Suspect, of {len(seeds)} random walks:", pd.Series(counts).to_string(), sep="\n")


def main() -> None:
    """Run one check, on a market for each seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=[*CHECKS, "leaks"], help="the question, as listed above")
    args = parse_with_seeds(parser, first=21, last=40)
    if args.check == "leaks":
        count_suspects(args.seeds)
    else:
        count_wins(args.check, args.seeds)


if __name__ == "__main__":
    main()
