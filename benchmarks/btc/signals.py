"""How much of a planted signal dqn_btc.py gets, and how much ridge regression does.

    python -m benchmarks.btc.signals --seeds 21 30
    python -m benchmarks.btc.signals --seeds 21 30 --kinds "weak column" --assets 5

Each learns from the early bars and trades the rest, with the same inputs and costs. Its share is
its Sharpe ratio's lead over holding, as a part of the lead of a rule that knows the signal.
With --assets, the DQN also learns from other markets of the same kind, and is scored on the first.
"""

import argparse
import json
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import dqn_btc
from benchmarks.btc.common import DEFAULTS, parse_with_seeds, run_quietly
from rigs.btc_markets import FIRST_PRICE, USUAL_VOLUME, VOLUME_NOISE

SIX = ["weak momentum", "momentum", "reversal", "regime", "weak column", "slow column"]
KINDS = [*SIX, "two columns", "rising"]
ECHOES = {"weak momentum": 0.1, "momentum": 0.2, "reversal": -0.2}  # of the last return
FLIP = 0.01  # the chance that a regime ends at a bar
PERSISTENCE = 0.995  # of the slow column
NEXT_ASSET = 1000  # is added to the seed for each further market

# The strength of each signal, in deviations of a bar's return.
REGIME_DRIFT = 0.2  # up or down
RISING_DRIFT = 0.07
WEAK_COLUMN = 0.1
SLOW_COLUMN = 0.03
TWO_COLUMNS = 0.2

COST = DEFAULTS.fee + DEFAULTS.slippage  # of a fill
FITTED_SHARE = 0.8  # of the early bars fit the ridge regression, and the rest choose its band
RIDGE_PENALTY = 0.1  # for each bar that is fitted
# A forecast must pass a band before it is worth a fill. The best of these is used.
RIDGE_BANDS = [0, 0.0002, 0.0005, COST]
RULE_BANDS = [0, 0.00005, 0.0001, 0.0005, COST]
LEAST_DEVIATION = 1e-12  # so that a rule that never trades scores 0


class Scale(NamedTuple):
    """The size of a market."""

    bar: str  # its length, as pandas writes it
    bars: int
    early: int  # the bars to learn from
    deviation: float  # of a bar's log return


DAILY = Scale("D", bars=10_000, early=2000, deviation=0.03)
HOURLY = Scale("h", bars=65_000, early=25_000, deviation=0.005)


class Signal(NamedTuple):
    """Returns with something to find in them, all in deviations of a bar's return."""

    returns: np.ndarray
    expected: np.ndarray  # what could be known of each, a bar before
    columns: dict[str, np.ndarray]  # which are known a bar before too


class Planted(NamedTuple):
    """A market with a signal in it."""

    candles: pd.DataFrame
    expected: np.ndarray  # the return to expect after each close
    early: int  # the bars to learn from
    extra_columns: list[str]  # the headings for --features


def echo(noise: np.ndarray, share: float) -> Signal:
    """Each return repeats this share of the last one."""
    expected = np.zeros_like(noise)
    for t in range(1, len(noise)):
        expected[t] = share * (expected[t - 1] + noise[t - 1])
    return Signal(expected + noise, expected, {})


def regime(noise: np.ndarray, rng: np.random.Generator) -> Signal:
    """A hidden drift that flips now and then. The best guess at it follows Bayes' rule."""
    flips = np.cumsum(rng.random(len(noise)) < FLIP)
    returns = noise + np.where(flips % 2, REGIME_DRIFT, -REGIME_DRIFT)
    expected = np.zeros_like(noise)
    rising = 0.5  # the chance that the drift is up
    for t, move in enumerate(returns):
        expected[t] = REGIME_DRIFT * (2 * rising - 1)
        odds = rising / (1 - rising) * np.exp(2 * REGIME_DRIFT * move)  # having seen the move
        rising = FLIP + (1 - 2 * FLIP) * odds / (1 + odds)  # allowing for a flip since
    return Signal(returns, expected, {})


def slowed(shocks: np.ndarray) -> np.ndarray:
    """A column that keeps most of its last value, and takes in a little of each shock."""
    intake = (1 - PERSISTENCE**2) ** 0.5  # so that its deviation stays 1
    column = shocks.copy()
    for t in range(1, len(column)):
        column[t] = PERSISTENCE * column[t - 1] + intake * shocks[t]
    return column


def make_signal(kind: str, bars: int, rng: np.random.Generator) -> Signal:
    """A signal of one of the KINDS."""
    noise, a, b = rng.normal(size=(3, bars))
    if kind in ECHOES:
        return echo(noise, ECHOES[kind])
    if kind == "regime":
        return regime(noise, rng)
    if kind == "rising":
        columns = {}
        expected = np.full(bars, RISING_DRIFT)
    elif kind == "two columns":  # which no linear rule can find
        columns = {"a": a, "b": b}
        expected = TWO_COLUMNS * a * np.sign(b)
    elif kind == "weak column":
        columns = {"a": a}
        expected = WEAK_COLUMN * a
    else:
        columns = {"a": slowed(a)}
        expected = SLOW_COLUMN * columns["a"]
    return Signal(expected + noise, expected, columns)


def make_market(kind: str, seed: int) -> Planted:
    """Daily bars or, for the slow column, many more hourly ones."""
    bar, bars, early, deviation = HOURLY if kind == "slow column" else DAILY
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    signal = make_signal(kind, bars + 1, rng)  # the last bar's columns tell of one more
    log_price = np.cumsum(np.append(0, deviation * signal.returns[:bars]))
    price = FIRST_PRICE * np.exp(log_price)
    opens = price[:-1]
    closes = price[1:]
    above, below, activity = rng.normal(size=(3, bars))
    wick = deviation / 3
    columns = {
        "time": pd.date_range("1990-01-01", periods=bars, freq=bar),
        "open": opens,
        "high": np.maximum(opens, closes) * np.exp(wick * abs(above)),
        "low": np.minimum(opens, closes) / np.exp(wick * abs(below)),
        "close": closes,
        "volume": USUAL_VOLUME * np.exp(VOLUME_NOISE * activity),
    }
    columns |= {name: values[1:] for name, values in signal.columns.items()}
    expected = deviation * signal.expected[1:]
    return Planted(pd.DataFrame(columns), expected, early, list(signal.columns))


def rule_sharpe(candles: pd.DataFrame, forecast: np.ndarray, band: float, start: int) -> float:
    """The Sharpe ratio of buying when the forecast passes +band, and selling at -band."""
    wanted = pd.Series(np.select([forecast > band, forecast < -band], [1, 0], np.nan))
    decided = wanted[start - 1 : len(candles) - 1]  # at the close before each bar
    held = decided.ffill().fillna(0).to_numpy()
    moves = (candles.close / candles.open - 1)[start:]
    returns = held * moves - COST * abs(np.diff(held, prepend=0))
    yearly = dqn_btc.YEAR / (candles.time[1] - candles.time[0])
    return returns.mean() / (returns.std() + LEAST_DEVIATION) * yearly**0.5


def ridge_forecast(market: Planted, fitted: int) -> np.ndarray:
    """The return after each close, by ridge regression on the agent's inputs in the first bars."""
    candles = dqn_btc.load_candles(market.candles, market.extra_columns)
    features = dqn_btc.make_features(candles)
    scaled = (features - features[:fitted].mean()) / features[:fitted].std()
    inputs = scaled.fillna(0).clip(-dqn_btc.LARGEST_INPUT, dqn_btc.LARGEST_INPUT).to_numpy()
    x = inputs[: fitted - 1]  # (bars, num_features)
    y = np.log(market.candles.close / market.candles.open)[1:fitted]  # the bar after each row
    penalty = RIDGE_PENALTY * fitted * np.eye(x.shape[1])
    weights = np.linalg.solve(x.T @ x + penalty, x.T @ y)
    return y.mean() + inputs @ weights


def ridge_sharpe(market: Planted) -> float:
    """The Sharpe ratio of trading that forecast in the later bars."""
    fitted = int(FITTED_SHARE * market.early)
    forecast = ridge_forecast(market, fitted)
    early = market.candles[: market.early]
    best_band = max(RIDGE_BANDS, key=lambda band: rule_sharpe(early, forecast, band, fitted))
    return rule_sharpe(market.candles, forecast, best_band, market.early)


def dqn_sharpe(markets: list[Planted], seed: int) -> float:
    """That of the script's last agent, with its defaults, in the later bars of the first market."""
    files = [f"early{i}.csv" for i in range(len(markets))]
    features = [f"--features={name}" for name in markets[0].extra_columns]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for file, market in zip(files, markets, strict=True):
            market.candles[: market.early].to_csv(file, index=False)
        markets[0].candles.to_csv("all.csv", index=False)
        run_quietly("--data", *files, *features, "--folds=1", f"--seed={seed}", "--run-dir=run")
        run_quietly("--evaluate", "run", "--data", "all.csv")
        results = json.loads(Path("run/evaluation/results.json").read_bytes())
    return results["strategies"]["dqn"]["sharpe"]


def sharpes(kind: str, seed: int, assets: int) -> dict[str, float]:
    """Each strategy's Sharpe ratio on one market. The rule knows the signal, and its best band."""
    markets = [make_market(kind, seed + NEXT_ASSET * i) for i in range(assets)]
    candles, expected, early, _ = markets[0]
    return {
        "hold": rule_sharpe(candles, np.ones(len(candles)), 0, early),
        "rule": max(rule_sharpe(candles, expected, band, early) for band in RULE_BANDS),
        "ridge": ridge_sharpe(markets[0]),
        "dqn": dqn_sharpe(markets, seed),
    }


def main() -> None:
    """Print a row for each kind of signal: the mean Sharpe ratios, and each learner's share."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="plant only these")
    parser.add_argument("--assets", type=int, default=1, help="markets for the DQN to learn from")
    args = parse_with_seeds(parser, first=21, last=30)
    means = {}
    for kind in args.kinds:
        runs = [sharpes(kind, seed, args.assets) for seed in args.seeds]
        means[kind] = pd.DataFrame(runs).mean()
    table = pd.DataFrame(means).T
    lead = (table.rule - table.hold).drop("rising", errors="ignore")  # there, the rule is to hold
    for learner in "ridge", "dqn":
        table[f"{learner}_share"] = (table[learner] - table.hold) / lead
    table.loc["mean of the six"] = table.reindex(SIX).mean(skipna=False)
    print(table.dropna(how="all").round(2).to_string())


if __name__ == "__main__":
    main()
