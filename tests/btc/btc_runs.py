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
QUICK = ["--epochs", "10", "--folds", "2", "--num-envs", "2", "--ensemble", "2", "--updates", "2"]


def run(*words, script=dqn_btc):
    """Drawing would be most of the time. The smoke test looks at the pictures."""
    with mock.patch.object(script, "draw_report"), mock.patch.object(script.Run, "draw_curves"):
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
