"""Made-up markets for dqn_btc.py, in which the right answer is known."""

import itertools

import numpy as np
import pandas as pd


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
