"""How much of a planted signal dqn_btc.py gets, and how much ridge regression does.

    python -m benchmarks.btc.signals --seeds 21 30
    python -m benchmarks.btc.signals --seeds 21 30 --kinds "weak column" --assets 5

Each learns from the early bars and trades the rest, with the same inputs and costs. Its share is
its Sharpe ratio's lead over holding, as a part of the lead of a rule that knows the signal.
With --assets, the DQN also learns from other markets of the same kind, and is scored on the first.
"""

import argparse
import io
import json
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import dqn_btc

COST = 0.0015  # of a fill: the default fee and slippage
SIX = ["weak momentum", "momentum", "reversal", "regime", "weak column", "slow column"]
KINDS = [*SIX, "two columns", "rising"]
ECHOES = {"weak momentum": 0.1, "momentum": 0.2, "reversal": -0.2}  # of the last return
DRIFT = 0.2  # of a regime, up or down, in deviations
FLIP = 0.01  # the chance that a regime ends at a bar
PERSISTENCE = 0.995  # of the slow column


class Signal(NamedTuple):
    """All in deviations of a bar's return."""

    returns: np.ndarray
    expected: np.ndarray  # what could be known of each, a bar before
    columns: dict[str, np.ndarray]  # which are known a bar before too


class Planted(NamedTuple):
    candles: pd.DataFrame
    expected: np.ndarray  # the return to expect after each close
    early: int  # the bars to learn from


def echo(noise: np.ndarray, share: float) -> Signal:
    expected = np.zeros_like(noise)
    for t in range(1, len(noise)):
        expected[t] = share * (expected[t - 1] + noise[t - 1])
    return Signal(expected + noise, expected, {})


def regime(noise: np.ndarray, rng: np.random.Generator) -> Signal:
    """A hidden drift that flips now and then. The best guess at it follows Bayes' rule."""
    flips = np.cumsum(rng.random(len(noise)) < FLIP)
    returns = noise + np.where(flips % 2, DRIFT, -DRIFT)
    expected = np.zeros_like(noise)
    rising = 0.5  # the chance that the drift is up
    for t, move in enumerate(returns):
        expected[t] = DRIFT * (2 * rising - 1)
        odds = rising / (1 - rising) * np.exp(2 * DRIFT * move)
        rising = FLIP + (1 - 2 * FLIP) * odds / (1 + odds)
    return Signal(returns, expected, {})


def make_signal(kind: str, bars: int, rng: np.random.Generator) -> Signal:
    noise, a, b = rng.normal(size=(3, bars))
    if kind in ECHOES:
        return echo(noise, ECHOES[kind])
    if kind == "regime":
        return regime(noise, rng)
    if kind == "rising":
        return Signal(0.07 + noise, np.full(bars, 0.07), {})
    if kind == "two columns":  # which no linear rule can find
        expected = 0.2 * a * np.sign(b)
        return Signal(expected + noise, expected, {"a": a, "b": b})
    if kind == "weak column":
        return Signal(0.1 * a + noise, 0.1 * a, {"a": a})
    for t in range(1, bars):
        a[t] = PERSISTENCE * a[t - 1] + a[t] * (1 - PERSISTENCE**2) ** 0.5
    return Signal(0.03 * a + noise, 0.03 * a, {"a": a})


def make_market(kind: str, seed: int) -> Planted:
    """Daily bars that move 3%, or for the slow column, many more hourly ones that move 0.5%."""
    is_slow = kind == "slow column"
    bars, early = (65_000, 25_000) if is_slow else (10_000, 2000)
    deviation = 0.005 if is_slow else 0.03
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    signal = make_signal(kind, bars + 1, rng)
    price = 1000 * np.exp(np.cumsum(np.append(0, deviation * signal.returns[:bars])))
    above, below, busy = rng.normal(size=(3, bars))
    columns = {
        "time": pd.date_range("1990-01-01", periods=bars, freq="h" if is_slow else "D"),
        "open": price[:-1],
        "high": np.maximum(price[:-1], price[1:]) * np.exp(deviation / 3 * abs(above)),
        "low": np.minimum(price[:-1], price[1:]) / np.exp(deviation / 3 * abs(below)),
        "close": price[1:],
        "volume": 1000 * np.exp(0.3 * busy),
    }
    columns |= {name: values[1:] for name, values in signal.columns.items()}
    return Planted(pd.DataFrame(columns), deviation * signal.expected[1:], early)


def extra_columns(market: Planted) -> list[str]:
    return list(market.candles.columns.intersection(["a", "b"]))


def rule_sharpe(candles: pd.DataFrame, forecast: np.ndarray, band: float, start: int) -> float:
    """Of buying when the forecast passes +band, and selling when it passes -band."""
    wanted = pd.Series(np.select([forecast > band, forecast < -band], [1, 0], np.nan))
    held = wanted[start - 1 : len(candles) - 1].ffill().fillna(0).to_numpy()
    moves = (candles.close / candles.open - 1)[start:]
    returns = held * moves - COST * abs(np.diff(held, prepend=0))
    yearly = dqn_btc.YEAR / (candles.time[1] - candles.time[0])
    return returns.mean() / (returns.std() + 1e-12) * yearly**0.5


def ridge_sharpe(market: Planted) -> float:
    """It is fitted on 80% of the early bars, and the rest of them choose its band."""
    candles = market.candles
    fitted = int(0.8 * market.early)
    features = dqn_btc.make_features(dqn_btc.load_candles(candles, extra_columns(market)))
    scaled = (features - features[:fitted].mean()) / features[:fitted].std()
    inputs = scaled.fillna(0).clip(-5, 5).to_numpy()
    x = inputs[: fitted - 1]
    y = np.log(candles.close / candles.open)[1:fitted]
    weights = np.linalg.solve(x.T @ x + 0.1 * fitted * np.eye(x.shape[1]), x.T @ y)
    forecast = y.mean() + inputs @ weights
    early = candles[: market.early]
    band = max([0, 0.0002, 0.0005, COST], key=lambda x: rule_sharpe(early, forecast, x, fitted))
    return rule_sharpe(candles, forecast, band, market.early)


def dqn_sharpe(markets: list[Planted], seed: int) -> float:
    """The script's last agent, with its defaults, on the later bars of the first market."""
    files = [f"early{i}.csv" for i in range(len(markets))]
    flags = ["--data", *files, "--folds", "1", "--seed", str(seed), "--run-dir", "run"]
    if extra_columns(markets[0]):
        flags += ["--features", *extra_columns(markets[0])]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for file, market in zip(files, markets, strict=True):
            market.candles[: market.early].to_csv(file, index=False)
        markets[0].candles.to_csv("all.csv", index=False)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            dqn_btc.main(flags)
            dqn_btc.main(["--evaluate", "run", "--data", "all.csv"])
        results = json.loads(Path("run/evaluation/results.json").read_bytes())
    return results["strategies"]["dqn"]["sharpe"]


def sharpes(kind: str, seed: int, assets: int) -> dict[str, float]:
    markets = [make_market(kind, seed + 1000 * i) for i in range(assets)]
    candles, expected, early = markets[0]
    bands = [0, 0.00005, 0.0001, 0.0005, COST]
    return {
        "hold": rule_sharpe(candles, np.ones(len(candles)), 0, early),
        "rule": max(rule_sharpe(candles, expected, band, early) for band in bands),
        "ridge": ridge_sharpe(markets[0]),
        "dqn": dqn_sharpe(markets, seed),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=[21, 30], help="the first and last")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--assets", type=int, default=1, help="markets for the DQN to learn from")
    args = parser.parse_args()
    seeds = range(args.seeds[0], args.seeds[1] + 1)
    means = {}
    for kind in args.kinds:
        means[kind] = pd.DataFrame([sharpes(kind, seed, args.assets) for seed in seeds]).mean()
    table = pd.DataFrame(means).T
    lead = (table.rule - table.hold).drop("rising", errors="ignore")  # there, the rule is to hold
    for learner in "ridge", "dqn":
        table[f"{learner}_share"] = (table[learner] - table.hold) / lead
    table.loc["mean of the six"] = table.reindex(SIX).mean(skipna=False)
    print(table.dropna(how="all").round(2).to_string())


if __name__ == "__main__":
    main()
