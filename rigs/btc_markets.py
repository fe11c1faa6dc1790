"""Made-up markets for dqn_btc.py, in which the right answer is known."""

import itertools

import numpy as np
import pandas as pd

PRICES = ["open", "high", "low", "close"]


def from_returns(returns: np.ndarray, seed: int, bar: str = "D") -> pd.DataFrame:
    above, below, activity = np.random.default_rng([seed, 1]).normal(size=(3, len(returns)))
    price, wick = 1000 * np.exp(np.cumsum(np.append(0, returns))), returns.std() / 3
    columns = {
        "open": price[:-1],
        "high": np.maximum(price[:-1], price[1:]) * np.exp(wick * abs(above)),
        "low": np.minimum(price[:-1], price[1:]) * np.exp(-wick * abs(below)),
        "close": price[1:],
        "volume": 1000 * np.exp(0.3 * activity),
    }
    times = pd.date_range("2015-01-01", periods=len(returns), freq=bar, tz="UTC", name="time")
    return pd.DataFrame(columns, times)


def walk(bars: int, seed: int, echo: float = 0, bar: str = "D", drift: float = 0) -> pd.DataFrame:
    """Each log return is `echo` times the last, plus 3% of noise. At 0, a random walk."""
    shocks = np.random.default_rng(seed).normal(0, 0.03, bars)
    returns = np.array([*itertools.accumulate(shocks, lambda last, new: echo * last + new)])
    return from_returns(returns + drift, seed, bar)


def planted(bars: int, seed: int, fit: float = 0.25) -> pd.DataFrame:
    """A column `mood`, known at the close, has this correlation with the next return."""
    mood, noise = np.random.default_rng(seed).normal(size=(2, bars + 1))
    returns = 0.03 * (fit * mood[:-1] + (1 - fit**2) ** 0.5 * noise[1:])
    return from_returns(returns, seed).assign(mood=mood[1:])


def rounded(bars: int, seed: int) -> pd.DataFrame:
    """A random walk about ten ticks above zero, as a small coin is when it has six decimals."""
    candles = from_returns(np.random.default_rng(seed).normal(0, 0.02, bars), seed)
    ticks = (10 * candles[PRICES] / candles.close.median()).round().clip(lower=3)
    return candles.assign(**(ticks / 1e6))


def thin(bars: int, seed: int, spread: float = 0.01) -> pd.DataFrame:
    """A random walk whose hours have one trade, at the bid or the ask, or in 30% of them none."""
    rng = np.random.default_rng(seed)
    middle = 100 * np.exp(rng.normal(0, 0.003, bars).cumsum())
    traded = np.append(True, rng.random(bars - 1) > 0.3)
    close = pd.Series(middle * (1 + spread * rng.choice([-0.5, 0.5], bars))).where(traded).ffill()
    candles = pd.DataFrame({"open": close.shift().bfill(), "close": close})
    volume = traded * rng.integers(1, 50, bars)
    candles = candles.assign(high=candles.max(axis=1), low=candles.min(axis=1), volume=volume)
    times = pd.date_range("2015-01-01", periods=bars, freq="h", tz="UTC", name="time")
    return candles.set_axis(times)[[*PRICES, "volume"]]


def with_day_range(hourly: pd.DataFrame) -> pd.DataFrame:
    """The whole day's high and low, on each of its hours."""
    day = hourly.groupby(hourly.index.date)
    day_high = day.high.transform("max") / hourly.close
    return hourly.assign(day_high=day_high, day_low=day.low.transform("min") / hourly.close)


def with_label(daily: pd.DataFrame) -> pd.DataFrame:
    """A classifier's target: 1 before a rise of 7% in five bars, 2 before such a fall, else 0."""
    change = daily.close.shift(-5) / daily.close - 1
    return daily.assign(label=np.select([change > 0.07, change < -0.07], [1, 2], 0))


def swing_low(candles: pd.DataFrame) -> pd.Series:
    """An edit to `make_features` that looks two bars ahead."""
    return (candles.low == candles.low.rolling(5, center=True).min()).astype(float)


def four_hour_close(candles: pd.DataFrame) -> pd.Series:
    """An edit to `make_features` that gives each hour the close of its four hours."""
    closes = candles.close.resample("4h").last()
    return closes.reindex(candles.index, method="ffill") / candles.close


def leaks(hourly: pd.DataFrame) -> dict[str, pd.Series]:
    """Columns that people leave in a file, all of which know the future."""
    close, low, day = hourly.close, hourly.low, hourly.groupby(hourly.index.date)
    return {
        "next return": close.shift(-1) / close - 1,
        "20-bar forward return": close.shift(-20) / close - 1,
        "20-bar forward label": (close.shift(-20) > close).astype(int),
        "close in 5 bars": close.shift(-5),
        "centred mean": close.rolling(21, center=True).mean() / close,
        "day's return on its hours": day.close.transform("last") / day.open.transform("first") - 1,
        "swing low": (low == low.rolling(5, center=True).min()).astype(int),
        "pivot's price": close.where(close == close.rolling(21, center=True).max()),
    }


def heikin_ashi(candles: pd.DataFrame) -> pd.DataFrame:
    close = candles[["open", "high", "low", "close"]].mean(axis=1)
    opens = close.shift().fillna(candles.open).ewm(alpha=0.5, adjust=False).mean()
    high, low = np.maximum(candles.high, opens), np.minimum(candles.low, opens)
    return candles.assign(open=opens, high=high, low=low, close=close)
