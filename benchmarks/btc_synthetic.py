"""dqn_btc.py on markets where the right answer is known.

    python benchmarks/btc_synthetic.py signal    # does it find a planted signal?
    python benchmarks/btc_synthetic.py noise     # does it claim an edge on random walks?
    python benchmarks/btc_synthetic.py scale     # time and memory against the number of bars

Other flags go to dqn_btc.py. `scale` runs on Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import dqn_btc  # noqa: E402


def ar1_candles(
    bars: int, coefficient: float, seed: int, noise: float = 0.03, bar: str = "D"
) -> pd.DataFrame:
    """Log returns r[t] = coefficient * r[t - 1] + noise; wicks and volume carry no signal."""
    shock, above, below, activity = np.random.default_rng(seed).normal(size=(4, bars))
    returns = lfilter([1], [1, -coefficient], noise * shock)
    price = 1000 * np.exp(np.cumsum(np.append(0, returns)))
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
    """The agent's results, and the Sharpe ratio of "long after an up bar" on the same bars."""
    with tempfile.TemporaryDirectory() as folder:
        candles.to_csv(f"{folder}/data.csv")
        args = dqn_btc.parse_args(["--data", f"{folder}/data.csv", "--run-dir", folder, *flags])
        _, results = dqn_btc.train(args)
    start = len(candles) - results["test_bars"]
    rule = (candles.close > candles.open).to_numpy(int)[start - 1 : -1]
    equity = dqn_btc.Market(candles, "", args.fee, args.slippage).equity(start, rule)
    return results, dqn_btc.measure(equity, rule, 365)["sharpe"]


def learn(coefficient: float, seeds: range, flags: list[str]) -> None:
    rows = []
    for seed in seeds:
        candles = ar1_candles(3000, coefficient, seed)
        results, rule = against_the_rule(candles, ["--seed", str(seed), *flags])
        rows.append((results["strategies"]["dqn"]["sharpe"], rule, results["beats_hold"]))
        print(f"seed {seed}: rule {rule:.2f}, agent {rows[-1][0]:.2f}. {results['verdict']}")
    agent, rule, edges = np.mean(rows, axis=0)
    print(f"Mean Sharpe: agent {agent:.2f}, rule {rule:.2f} ({agent / rule:.0%})")
    print(f"Edge claimed on {round(edges * len(rows))} of {len(rows)}")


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
        print(
            f"| {bars:,} | {usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1024:.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("check", choices=["signal", "noise", "scale"])
    args, flags = parser.parse_known_args()
    dqn_btc.torch.set_num_threads(1)
    if args.check == "signal":
        learn(0.3, range(1, 11), flags)
    elif args.check == "noise":
        learn(0.0, range(1, 21), flags)
    else:
        scale(flags)


if __name__ == "__main__":
    main()
