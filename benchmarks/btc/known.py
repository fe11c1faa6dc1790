"""dqn_btc.py's verdict on made-up markets, where the right answer is known.

python -m benchmarks.btc.known signal   # does an honest column win?
python -m benchmarks.btc.known noise    # does a random walk?
python -m benchmarks.btc.known traps    # or one with impossible fills, or a leak?
python -m benchmarks.btc.known leaks    # does it notice columns that know the future?
"""

import argparse
import io
import json
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pandas as pd

import dqn_btc
from rigs import btc_markets as markets
from rigs.btc_markets import walk


def results_on(candles: pd.DataFrame, seed: int, *flags: str) -> dict:
    """Any column after the volume is given as an input."""
    extras = ["--features", *candles.columns[5:]] if candles.shape[1] > 5 else []
    with tempfile.TemporaryDirectory() as folder:
        data = f"{folder}/data.csv"
        candles.to_csv(data)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            dqn_btc.main(["--data", data, "--run-dir", folder, f"--seed={seed}", *extras, *flags])
        return json.loads(Path(folder, "results.json").read_bytes())


def results_with_edit(candles: pd.DataFrame, seed: int, feature: Callable) -> dict:
    """As if `make_features` had been given one more line."""
    original = dqn_btc.make_features
    with mock.patch("dqn_btc.make_features", lambda x: original(x).assign(edit=feature(x))):
        return results_on(candles, seed, "--epochs=30")


MARKETS: dict[str, dict[str, Callable[[int], dict]]] = {
    "signal": {"an honest column": lambda seed: results_on(markets.planted(3000, seed), seed)},
    "noise": {
        "a walk that rises or falls": lambda seed: results_on(
            walk(3000, seed, drift=0.002 * (-1) ** seed), seed
        )
    },
    "traps": {
        "rounded prices": lambda seed: results_on(markets.rounded(1500, seed), seed, "--epochs=30"),
        "a thin market": lambda seed: results_on(markets.thin(4000, seed), seed),
        "the day's range": lambda seed: results_on(
            markets.with_day_range(walk(8000, seed, bar="h")), seed, "--epochs=30"
        ),
        "a label": lambda seed: results_on(markets.with_label(walk(2400, seed)), seed),
        "a swing low": lambda seed: results_with_edit(walk(2010, seed), seed, markets.swing_low),
        "a four-hour close": lambda seed: results_with_edit(
            walk(8000, seed, bar="h"), seed, markets.four_hour_close
        ),
    },
}


def count_wins(check: str, seeds: range) -> None:
    for name, run in MARKETS[check].items():
        runs = pd.json_normalize([run(seed) for seed in seeds])
        suspect = runs.suspect_inputs.map(bool).sum()
        sharpe = runs["strategies.dqn.sharpe"].mean()
        print(
            f"{name}: {runs.beats_hold.sum()} wins and {suspect} suspect, of {len(runs)};",
            f"mean Sharpe {sharpe:.2f};",
            f"foresight {runs.foresight.min():.2f} to {runs.foresight.max():.2f}",
            flush=True,
        )


def count_suspects(seeds: range) -> None:
    """A suspect column rules a win out whatever is learnt, so nothing is trained."""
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=[*MARKETS, "leaks"])
    parser.add_argument("--seeds", type=int, nargs=2, default=[21, 40], help="the first and last")
    args = parser.parse_args()
    seeds = range(args.seeds[0], args.seeds[1] + 1)
    if args.check == "leaks":
        count_suspects(seeds)
    else:
        count_wins(args.check, seeds)


if __name__ == "__main__":
    main()
