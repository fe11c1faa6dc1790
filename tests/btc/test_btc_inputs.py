"""What a user chooses to train on: --features, --start and --end."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from btc_runs import CANDLES, no_pictures, outputs, refusal, train  # noqa: F401
from btc_synthetic import against_the_rule, ar1_candles

import dqn_btc

NOISE = np.random.default_rng(1).normal(size=800)
MOOD = CANDLES.assign(**{"Fear & Greed": 50 + 10 * NOISE, "K": 1e-9 * NOISE[::-1]})
FLAGS = ["--features", "Fear & Greed", "K"]


def leaks(source, *features):
    return dqn_btc.find_leaks(dqn_btc.Market(dqn_btc.load_candles(source, features), "", 0, 0))


def test_features_are_scaled_on_training_bars_and_outlive_the_run(tmp_path, capsys):
    run = tmp_path / "run"
    train(run, MOOD[:700], *FLAGS)
    assert "too well" not in capsys.readouterr().err
    (tmp_path / "run.csv").unlink()
    dqn_btc.main(["--resume", str(run), "--epochs", "13"])
    first = torch.load(run / "checkpoint.pt")["parts"]["agent0"]["best"]
    seen = MOOD[FLAGS[1:]][: 350 * 4 // 5]
    np.testing.assert_allclose(first["mean"][-2:], seen.mean(), rtol=1e-5)
    np.testing.assert_allclose(first["std"][-2:], seen.std(), rtol=1e-5)

    MOOD[MOOD.columns[::-1]].to_csv(newer := tmp_path / "newer.csv")
    dqn_btc.main(["--evaluate", str(run), "--data", str(newer)])
    features = dqn_btc.make_features(dqn_btc.load_candles(newer, FLAGS[1:]))
    assert features.K.equals(dqn_btc.make_features(CANDLES).K)  # the file's K is one more input
    policy, position = dqn_btc.load_policy(run), 0
    for row, held in zip(
        features[699:-1].values, outputs(run / "evaluation")[0].position, strict=True
    ):
        position = dqn_btc.NEXT_POSITION[position, policy([*row, position])]
        assert position == held
    dqn_btc.main(["--predict", str(run), "--data", str(newer)])
    assert "if you are long" in capsys.readouterr().out

    CANDLES.to_csv(newer)
    assert "Fear & Greed" in refusal(capsys, "--predict", run, "--data", newer)
    assert "Fear & Greed" in refusal(capsys, "--predict", run, "--symbol", "BTCUSDT")
    assert "--features" in refusal(capsys, "--resume", run, "--features", "K")


@pytest.mark.parametrize("values", ["bullish", "", "2024-03-17", ["1.5"] * 39 + ["(1.5)"]])
def test_a_feature_that_is_not_numbers_is_refused_by_name(values):
    with pytest.raises(dqn_btc.UsageError, match="'my mood' must hold numbers"):
        dqn_btc.load_candles(CANDLES[:40].assign(**{"my mood": values}), ["my mood"])


def test_features_as_sites_write_them():
    cells = ["4.96%", "\N{MINUS SIGN}0.5%", "-1,200.5", "", "n/a", "#N/A", "-", "2K"]
    cells += ["\N{EN DASH}3", "1.5万", "2亿", "\uff11\uff0e5"]
    candles = dqn_btc.load_candles(CANDLES[:12].assign(**{"Change %": cells}), ["Change %"])
    expected = [4.96, -0.5, -1200.5, *[np.nan] * 4, 2000, -3, 15e3, 2e8, 1.5]
    np.testing.assert_array_equal(candles["feature:Change %"], expected)


@pytest.mark.parametrize("leak", ["move", "direction", "price", "mean price's move"])
def test_a_feature_from_the_future_gets_a_warning(leak):
    move = CANDLES.close.diff()
    columns = {"move": move, "direction": np.sign(move), "price": CANDLES.close}
    column = columns.get(leak, (CANDLES.high + CANDLES.low).diff()).shift(-1)
    assert "predicts the next move too well" in leaks(CANDLES.assign(Next=column), "Next")["Next"]


def test_a_suspect_input_is_named_in_the_verdict_too(tmp_path, capsys):
    leaky = CANDLES.assign(Next=CANDLES.close.diff().shift(-1))
    _, results = train(tmp_path / "run", leaky, "--features", "Next", "--epochs", "1")
    assert "Warning: Next predicts" in capsys.readouterr().err
    assert results["suspect_inputs"] == ["Next"] and "Next may know" in results["verdict"]


@pytest.mark.parametrize("peek", [lambda x: x.shift(-1) / x, lambda x: x / x.mean()])
def test_an_edit_that_looks_ahead_is_suspect(monkeypatch, peek):
    assert not leaks(CANDLES)
    stock = dqn_btc.make_features
    monkeypatch.setattr(dqn_btc, "make_features", lambda x: stock(x).assign(mine=peek(x.close)))
    assert list(leaks(CANDLES)) == ["mine"]


def test_a_feature_that_goes_unheeded_gets_a_warning(tmp_path, capsys):
    late = CANDLES.assign(late=pd.Series(NOISE, CANDLES.index)[500:-1])
    train(tmp_path / "run", late, "--features", "late", "--epochs", "1")
    assert "ignores late" in capsys.readouterr().err
    dqn_btc.main(["--predict", str(tmp_path / "run")])
    assert "the last bar has no late" in capsys.readouterr().err


@pytest.mark.parametrize("heading", ["close_1", "Volume (ETH)", "price", "SPY Adj Close", "up"])
def test_a_feature_takes_no_other_role_and_survives_a_saved_frame(tmp_path, heading):
    frame = CANDLES.add_prefix("X." if heading == "price" else "")
    frame.insert(0, heading, values := NOISE > 0 if heading == "up" else 50 + NOISE)
    dqn_btc.load_candles(frame, [heading]).to_csv(tmp_path / "saved.csv")
    candles = dqn_btc.load_candles(tmp_path / "saved.csv", [heading])
    np.testing.assert_array_equal(candles, CANDLES.assign(last=1.0 * values))


def test_only_the_real_files_leak_gets_a_warning(real_data):
    path = real_data / "candles/BTCUSDT-1d-2017-2024.csv"
    assert list(leaks(path, "PriceChange", "MeanPrice", "K")) == ["PriceChange"]


@pytest.mark.slow
def test_it_learns_from_a_feature():
    mood = np.random.default_rng(0).choice([-1, 1], 800)
    candles = ar1_candles(800, 0, seed=1, noise=0.02)
    trend = np.exp(np.cumsum(np.append([0, 0], 0.015 * mood[:-1])))
    prices = pd.DataFrame({"open": candles.open * trend[:-1], "close": candles.close * trend[1:]})
    candles = prices.assign(high=prices.max(axis=1), low=prices.min(axis=1), sentiment=mood)
    results, _ = against_the_rule(candles, ["--features", "sentiment", "--folds", "1"])
    rule = (mood[399:-1] > 0).astype(int)
    equity = dqn_btc.Market(candles, "", 0.001, 0.0005).equity(400, rule)
    best = dqn_btc.measure(equity, rule, 365)["sharpe"]
    assert results["strategies"]["dqn"]["sharpe"] > 0.8 * best > 4


@pytest.mark.parametrize(
    ("start", "end", "first", "last"),
    [
        ("2015-01-02", "2015-01-03", "2015-01-02 00:00", "2015-01-03 23:00"),
        ("2015", "2015-01", "2015-01-01 00:00", "2015-01-31 23:00"),
        ("2015-01-02 08:00", "2015-01-02T10:00", "2015-01-02 08:00", "2015-01-02 10:00"),
    ],
)
def test_both_dates_are_included(tmp_path, start, end, first, last):
    ar1_candles(800, 0, seed=1, bar="h").to_csv(data := tmp_path / "hours.csv")
    args = dqn_btc.parse_args(["--data", str(data), "--start", start, "--end", end])
    times = dqn_btc.get_candles(args, may_simulate=True)[0].index
    assert times[[0, -1]].strftime("%Y-%m-%d %H:%M").tolist() == [first, last]


@pytest.mark.parametrize(
    "dates", ["--start=01/02/2020", "--end=2020-13", "--start=2021 --end=2020"]
)
def test_dates_in_doubt_are_refused(capsys, dates):
    assert dates.split("=")[0] in refusal(capsys, *dates.split())


def test_a_run_with_an_end_is_evaluated_and_predicts_past_it(tmp_path, capsys):
    _, results = train(run := tmp_path / "run", CANDLES, "--start", "2015-02", "--end", "2016")
    assert (results["test_bars"], results["test_end"][:10]) == (350, "2016-12-31")
    dqn_btc.main(["--evaluate", str(run)])
    assert outputs(run / "evaluation")[1]["test_start"][:10] == "2017-01-01"
    with mock.patch.object(dqn_btc, "trade", wraps=dqn_btc.trade) as trade:
        dqn_btc.main(["--evaluate", str(run), "--start", "2017-02"])
    assert outputs(run / "evaluation")[1]["test_start"][:10] == "2017-02-01"
    assert len(trade.call_args.args[1]) == 800 - 31  # the indicators had the bars before it
    dqn_btc.main(["--predict", str(run)])
    assert f"after {CANDLES.index[-1]:%Y-%m-%d}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ("--data a.csv --interval 4h", "a file's bars are used as they are"),
        ("--borrow-rate 0.2", "without --short"),
        ("--interval 4h --short --borrow-rate 0.2", ""),
        ("--data a.csv", ""),
    ],
)
def test_a_flag_without_effect_is_named(flags, warning, capsys):
    dqn_btc.parse_args(flags.split())
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)
