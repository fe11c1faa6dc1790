"""Made-up markets for dqn_btc.py, in which the right answer is known."""

import numpy as np
import pandas as pd

PRICES = ["open", "high", "low", "close"]
FIRST_DAY = "2015-01-01"
FIRST_PRICE = 1000
USUAL_VOLUME = 1000
VOLUME_NOISE = 0.3  # the deviation of the volume's logarithm
NOISE = 0.03  # the deviation of a bar's log return
TICKS_IN_A_COIN = 1e6  # prices with six decimals
QUIET_SHARE = 0.3  # of a thin market's hours have no trade
LABEL_MOVE = 0.07  # the rise or fall that a classifier is to foretell


def from_returns(returns: np.ndarray, seed: int, bar: str = "D") -> pd.DataFrame:
    """Candles with these log returns, no gaps between them, and random wicks and volumes."""
    above, below, activity = np.random.default_rng([seed, 1]).normal(size=(3, len(returns)))
    price = FIRST_PRICE * np.exp(np.cumsum(np.append(0, returns)))
    opens = price[:-1]
    closes = price[1:]
    wick = returns.std() / 3
    columns = {
        "open": opens,
        "high": np.maximum(opens, closes) * np.exp(wick * abs(above)),
        "low": np.minimum(opens, closes) * np.exp(-wick * abs(below)),
        "close": closes,
        "volume": USUAL_VOLUME * np.exp(VOLUME_NOISE * activity),
    }
    times = pd.date_range(FIRST_DAY, periods=len(returns), freq=bar, tz="UTC", name="time")
    return pd.DataFrame(columns, times)


def walk(bars: int, seed: int, echo: float = 0, bar: str = "D", drift: float = 0) -> pd.DataFrame:
    """Each log return is `echo` times the last, plus 3% of noise. At 0, a random walk."""
    returns = np.random.default_rng(seed).normal(0, NOISE, bars)
    for t in range(1, bars):
        returns[t] += echo * returns[t - 1]
    return from_returns(returns + drift, seed, bar)


def planted(bars: int, seed: int, fit: float = 0.25) -> pd.DataFrame:
    """A column `mood`, known at the close, has this correlation with the next return."""
    mood, noise = np.random.default_rng(seed).normal(size=(2, bars + 1))
    noise_weight = (1 - fit**2) ** 0.5  # so that the mixture has a deviation of 1
    returns = NOISE * (fit * mood[:-1] + noise_weight * noise[1:])
    return from_returns(returns, seed).assign(mood=mood[1:])


def rounded(bars: int, seed: int) -> pd.DataFrame:
    """A random walk about ten ticks above zero, as a small coin is when it has six decimals."""
    candles = from_returns(np.random.default_rng(seed).normal(0, 0.02, bars), seed)
    ticks = 10 * candles[PRICES] / candles.close.median()  # the median close is ten ticks
    ticks = ticks.round().clip(lower=3)
    return candles.assign(**(ticks / TICKS_IN_A_COIN))


def thin(bars: int, seed: int, spread: float = 0.01) -> pd.DataFrame:
    """A random walk whose hours have one trade, at the bid or the ask, or in 30% of them none."""
    rng = np.random.default_rng(seed)
    middle = 100 * np.exp(rng.normal(0, 0.003, bars).cumsum())  # from 100, by 0.3% an hour
    traded = np.append(True, rng.random(bars - 1) > QUIET_SHARE)
    side = rng.choice([-0.5, 0.5], bars)  # the bid or the ask, in spreads from the middle
    close = pd.Series(middle * (1 + spread * side)).where(traded).ffill()
    candles = pd.DataFrame({"open": close.shift().bfill(), "close": close})
    volume = traded * rng.integers(1, 50, bars)
    candles = candles.assign(high=candles.max(axis=1), low=candles.min(axis=1), volume=volume)
    times = pd.date_range(FIRST_DAY, periods=bars, freq="h", tz="UTC", name="time")
    return candles.set_axis(times)[[*PRICES, "volume"]]


def with_day_range(hourly: pd.DataFrame) -> pd.DataFrame:
    """The whole day's high and low, on each of its hours."""
    day = hourly.groupby(hourly.index.date)
    day_high = day.high.transform("max") / hourly.close
    day_low = day.low.transform("min") / hourly.close
    return hourly.assign(day_high=day_high, day_low=day_low)


def with_label(daily: pd.DataFrame) -> pd.DataFrame:
    """A classifier's target: 1 before a rise of 7% in five bars, 2 before such a fall, else 0."""
    change = daily.close.shift(-5) / daily.close - 1
    label = np.select([change > LABEL_MOVE, change < -LABEL_MOVE], [1, 2], default=0)
    return daily.assign(label=label)


def swing_low(candles: pd.DataFrame) -> pd.Series:
    """An edit to `make_features` that looks two bars ahead."""
    return (candles.low == candles.low.rolling(5, center=True).min()).astype(float)


def four_hour_close(candles: pd.DataFrame) -> pd.Series:
    """An edit to `make_features` that gives each hour the close of its four hours."""
    closes = candles.close.resample("4h").last()
    return closes.reindex(candles.index, method="ffill") / candles.close


def leaks(hourly: pd.DataFrame) -> dict[str, pd.Series]:
    """Columns that people leave in a file, all of which know the future."""
    close = hourly.close
    low = hourly.low
    day = hourly.groupby(hourly.index.date)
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
    """The smoothed candles that charts offer, at whose prices nobody could have traded."""
    close = candles[PRICES].mean(axis=1)
    opens = close.shift().fillna(candles.open).ewm(alpha=0.5, adjust=False).mean()
    high = np.maximum(candles.high, opens)
    low = np.minimum(candles.low, opens)
    return candles.assign(open=opens, high=high, low=low, close=close)
