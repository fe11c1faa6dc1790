"""Short runs on a small market, for the tests in this folder."""

import json

import numpy as np
import pandas as pd
import pytest
from btc_synthetic import ar1_candles

import dqn_btc

CANDLES = ar1_candles(800, 0.3, seed=5)
CANDLES["open"] *= np.exp(np.random.default_rng(0).normal(0, 0.002, 800))  # gaps between bars
CANDLES["high"], CANDLES["low"] = CANDLES.high * 1.01, CANDLES.low * 0.99
QUICK = ["--epochs", "12", "--folds", "2", "--num-envs", "2", "--ensemble", "2", "--updates", "3"]


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing is most of the time of these short runs. The smoke test looks at the pictures."""
    monkeypatch.setattr(dqn_btc, "draw_report", lambda *args: None)
    monkeypatch.setattr(dqn_btc.Run, "draw_curves", lambda self: None)


def train(folder, candles=CANDLES, *flags):
    candles.to_csv(data := folder.with_suffix(".csv"))
    dqn_btc.main(["--data", str(data), "--run-dir", str(folder), *QUICK, *flags])
    return outputs(folder)


def outputs(folder):
    results = json.loads((folder / "results.json").read_text())
    return pd.read_csv(folder / "backtest.csv"), results


def refusal(capsys, *argv):
    with pytest.raises(SystemExit, match=r"^2$"):
        dqn_btc.main(list(map(str, argv)))
    return capsys.readouterr().err


def bars(opens, closes):
    times = pd.date_range("2020-01-01", periods=len(opens), tz="UTC", name="time")
    prices = pd.DataFrame({"open": opens, "close": closes}, times, dtype=float)
    return prices.assign(high=prices.max(axis=1), low=prices.min(axis=1), volume=1.0)
