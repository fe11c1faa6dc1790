"""Short runs on a small market, for the tests in this folder."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
from trainers import read_json

import dqn_btc
from rigs.btc_markets import walk

CANDLES = walk(800, seed=5, echo=0.3)
CANDLES["open"] *= np.exp(np.random.default_rng(0).normal(0, 0.002, 800))  # gaps between bars
CANDLES["high"], CANDLES["low"] = CANDLES.high * 1.01, CANDLES.low * 0.99
QUICK = ["--epochs", "10", "--folds", "2", "--updates", "2"]


def run(*words, script=dqn_btc):
    """Pictures and cuts would be most of the time. They have tests of their own."""
    with (
        mock.patch.object(script, "draw_report"),
        mock.patch.object(script.Run, "draw_curves"),
        mock.patch.object(script, "looking_ahead", return_value=[]),
    ):
        script.main(list(map(str, words)))


def train(folder, candles=CANDLES, *flags, script=dqn_btc):
    candles.to_csv(data := folder.with_suffix(".csv"))
    run("--data", data, "--run-dir", folder, *QUICK, *flags, script=script)
    return outputs(folder)


def outputs(folder):
    return pd.read_csv(folder / "backtest.csv"), read_json(folder / "results.json")


def refusal(capsys, *words, script=dqn_btc):
    with pytest.raises(SystemExit, match=r"^2$"):
        run(*words, script=script)
    return capsys.readouterr().err


def account(market, start, held):
    return dqn_btc.open_account(market, start, np.asarray(held, int))


def holding(candles):
    """An account that holds from the second bar on, at no cost."""
    return account(dqn_btc.Market(candles, "", 0, 0), 1, np.ones(len(candles) - 1))


def verdict(*accounts, folds=()):
    """The results for these accounts, with more folds that start at these bars of the first."""
    times = accounts[0].market.candles.index
    edges = [*times[[accounts[0].start, *folds]], times[-1] + pd.Timedelta(days=9999)]
    with mock.patch.object(dqn_btc, "looking_ahead", return_value=[]):
        suspects = dqn_btc.find_suspects(list(accounts))
    return dqn_btc.judge(list(accounts), edges, suspects, 1).results


def broker(candles, positions, fee, slip, rate=0):
    """Equity at each close, from cash and coins, one order at a time."""
    cash, coins, held, equity = 1000.0, 0.0, 0, []
    for bar, wanted in zip(candles.itertuples(), positions, strict=True):
        ask, bid = bar.open * (1 + slip), bar.open * (1 - slip)
        if wanted != held:
            cash += coins * bid * (1 - fee) if coins > 0 else coins * ask / (1 - fee)
            coins, held = 0.0, wanted
            if cash > 0 and wanted == 1:
                cash, coins = 0.0, cash * (1 - fee) / ask
            elif cash > 0 and wanted == -1:
                cash, coins = cash * (2 - fee), -cash / bid
        if cash + coins * bar.high <= 0:
            cash = coins = 0.0
        cash += min(coins, 0) * bar.close * rate / 365
        equity.append(max(cash + coins * bar.close, 0))
    return np.array(equity)
