"""dqn_btc.py on markets where the right answer is known.

    python benchmarks/btc_synthetic.py signal    # does it find a planted signal? Try --short
    python benchmarks/btc_synthetic.py noise     # does it claim an edge on random walks?
    python benchmarks/btc_synthetic.py scale     # time and memory against the number of bars
    python benchmarks/btc_synthetic.py folds     # time against the number of folds

Other flags go to dqn_btc.py. `scale` runs on Linux only.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import dqn_btc  # noqa: E402


def ar1_candles(
    bars: int, coefficient: float, seed: int, noise: float = 0.03, bar: str = "D", drift: float = 0
) -> pd.DataFrame:
    """Log returns r[t] = coefficient * r[t - 1] + noise, plus drift. Nothing else is signal."""
    shock, above, below, activity = np.random.default_rng(seed).normal(size=(4, bars))
    returns = np.array([*itertools.accumulate(noise * shock, lambda r, e: coefficient * r + e)])
    price = 1000 * np.exp(np.cumsum(np.append(0, returns + drift)))
    columns = {
        "open": price[:-1],
        "high": np.maximum(price[:-1], price[1:]) * np.exp(noise / 3 * abs(above)),
        "low": np.minimum(price[:-1], price[1:]) * np.exp(-noise / 3 * abs(below)),
        "close": price[1:],
        "volume": 1000 * np.exp(0.3 * activity),
    }
    times = pd.date_range("2015-01-01", periods=bars, freq=bar, tz="UTC", name="time")
    return pd.DataFrame(columns, times)


def against_the_rule(candles: pd.DataFrame, flags: list[str]) -> tuple[dict, float]:
    """The agent's results, and the Sharpe ratio of following the last bar, on the same bars."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(dqn_btc, "draw_report"),  # nobody would see the pictures
        mock.patch.object(dqn_btc.Run, "draw_curves"),
    ):
        candles.to_csv(f"{folder}/data.csv")
        args = dqn_btc.parse_args(["--data", f"{folder}/data.csv", "--run-dir", folder, *flags])
        _, results = dqn_btc.train(args)
    start = len(candles) - results["test_bars"]
    rule = np.where(candles.close > candles.open, 1, -1 if args.short else 0)[start - 1 : -1]
    market = dqn_btc.Market(candles, "", args.fee, args.slippage, args.short, args.borrow_rate)
    return results, dqn_btc.measure(market.equity(start, rule), rule, 365)["sharpe"]


def learn(coefficient: float, drifts: list[float], flags: list[str]) -> None:
    """A new market for each drift, with seeds from 1."""
    rows = []
    for seed, drift in enumerate(drifts, start=1):
        candles = ar1_candles(3000, coefficient, seed, drift=drift)
        results, rule = against_the_rule(candles, ["--seed", str(seed), *flags])
        agent = results["strategies"]["dqn"]["sharpe"]
        rows.append((agent, rule, results["beats_hold"], results["sharpe_difference"]["low"] > 0))
        print(f"seed {seed}: rule {rule:.2f}, agent {agent:.2f}. {results['verdict']}", flush=True)
    agent, rule, wins, clear = np.sum(rows, axis=0)
    print(f"Mean Sharpe: agent {agent / len(rows):.2f}, rule {rule / len(rows):.2f}")
    print(f"A win claimed on {wins:.0f} of {len(rows)}; the interval alone would claim {clear:.0f}")


def folds(flags: list[str]) -> None:
    print("| Folds | CPU seconds | For each agent |\n|---|---|---|")
    candles, flags = ar1_candles(3000, 0, seed=1), ["--epochs", "32", *flags]  # replay is then full
    against_the_rule(candles, ["--smoke"])  # the first run also pays for imports
    for count in (4, 16, 64):
        started = time.process_time()
        against_the_rule(candles, ["--folds", str(count), *flags])
        spent = time.process_time() - started
        print(f"| {count} | {spent:.1f} | {spent / (count + 1):.2f} |")


def scale(flags: list[str]) -> None:
    print("| Bars | CPU seconds | Peak MB |\n|---|---|---|")
    for bars in (3_500, 35_000, 175_000, 350_000):
        with tempfile.TemporaryDirectory() as folder:
            ar1_candles(bars, 0, seed=1, noise=0.001, bar="min").to_csv(f"{folder}/data.csv")
            command = [sys.executable, str(ROOT / "dqn_btc.py"), "--data", f"{folder}/data.csv"]
            process = subprocess.Popen(
                [*command, "--run-dir", folder, *flags], stdout=subprocess.DEVNULL
            )
            _, _, usage = os.wait4(process.pid, 0)
            assert json.loads(Path(folder, "results.json").read_text())["test_bars"] == bars // 2
        seconds = usage.ru_utime + usage.ru_stime
        print(f"| {bars:,} | {seconds:.1f} | {usage.ru_maxrss / 1024:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("check", choices=["signal", "noise", "scale", "folds"])
    args, flags = parser.parse_known_args()
    dqn_btc.torch.set_num_threads(1)
    if args.check == "signal":
        learn(0.3, [0] * 10, flags)
    elif args.check == "noise":
        learn(0.0, [-0.002, 0.002] * 20, flags)
    elif args.check == "folds":
        folds(flags)
    else:
        scale(flags)


if __name__ == "__main__":
    main()
