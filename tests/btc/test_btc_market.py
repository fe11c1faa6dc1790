import numpy as np
import pandas as pd
import pytest
from btc_runs import bars
from btc_synthetic import ar1_candles

from dqn_btc import BUY, HOLD, SELL, Market, follow, kdj, load_candles, make_features, measure
from dqn_btc import sharpe_interval as interval


@pytest.fixture(scope="module")
def daily(real_data):
    return load_candles(real_data / "candles/BTCUSDT-1d-2017-2024.csv")


def test_fills_are_at_the_next_open_with_costs_and_compound():
    market = Market(bars([1, 100, 120, 200], [50, 110, 150, 10]), "", fee=0.01, slippage=0.02)
    coins = 1000 * 0.99 / 102
    expected = [coins * 110, coins * 150, coins * 200 * 0.98 * 0.99]
    assert market.equity(1, np.array([1, 1, 0])) == pytest.approx(expected)


def test_the_reward_is_negative_when_fees_eat_the_gain():
    market = Market(bars([100, 100], [100, 100.5]), "", fee=0.01, slippage=0)
    assert market.reward(0, 0, 1) == pytest.approx(np.log(0.99 * 1.005))
    assert market.reward(0, 0, 1) < 0 == market.reward(0, 0, 0)


def test_shaping_the_reward_leaves_the_backtest_alone(monkeypatch):
    market = Market(bars([100, 100], [100, 110]), "", fee=0, slippage=0)
    monkeypatch.setattr(Market, "reward", lambda *_: -1.0)
    assert market.equity(1, np.array([1])) == pytest.approx([1100])


def test_buying_twice_or_selling_nothing_changes_nothing():
    actions = np.array([SELL, BUY, BUY, HOLD, SELL, SELL, HOLD])
    assert follow(np.stack([actions, actions], axis=1), 0).tolist() == [0, 1, 1, 1, 0, 0, 0]


def test_kdj_by_hand():
    lines = kdj(bars([10] * 9 + [20], [10] * 8 + [20, 15]))
    assert (lines[:8] == 50).all(axis=None)
    assert lines.iloc[8].tolist() == pytest.approx([200 / 3, 500 / 9, 800 / 9])  # RSV is 100
    assert lines.K.iloc[9] == pytest.approx(400 / 9 + 50 / 3)  # RSV is 50
    assert (kdj(bars([5] * 12, [5] * 12)) == 50).all(axis=None)  # high equals low


def test_features_are_causal_and_free_of_scale_and_date():
    candles = ar1_candles(100, 0, seed=1)
    features = make_features(candles)
    pd.testing.assert_frame_equal(make_features(candles[:60]), features[:60])
    moved = (candles * 1000).set_axis(candles.index + pd.Timedelta(weeks=500))
    np.testing.assert_allclose(make_features(moved), features, atol=1e-9)
    leaky = candles.assign(PriceChange=candles.close.diff().shift(-1), K=1.0)
    pd.testing.assert_frame_equal(make_features(leaky), features)


def test_measures_by_hand():
    figures = measure(np.array([900.0, 1080, 810, 1215]), np.array([1, 1, 0, 1]), bars_per_year=2)
    returns = np.array([-0.1, 0.2, -0.25, 0.5])
    assert figures == pytest.approx(
        {
            "total_return": 0.215,
            "cagr": 1.215**0.5 - 1,
            "sharpe": returns.mean() / returns.std(ddof=1) * 2**0.5,
            "max_drawdown": -0.25,
            "trades": 3,
            "exposure": 0.75,
        }
    )


def test_never_trading_scores_zero_and_not_nan():
    assert set(measure(np.full(9, 1000.0), np.zeros(9), 365).values()) == {0}


@pytest.mark.parametrize(("bar", "expected"), [("D", 365), ("h", 8760), ("B", 261), ("W", 52.14)])
def test_sharpe_is_annualised_for_the_bar_length(bar, expected):
    market = Market(ar1_candles(600, 0, seed=1, bar=bar), "", 0, 0)
    assert market.bars_per_year() == pytest.approx(expected, rel=0.005)


def test_a_stray_weekend_bar_does_not_change_the_year():
    candles = ar1_candles(700, 0, seed=1)
    kept = candles[(candles.index.day_of_week < 5) | (np.arange(700) < 7)]
    assert Market(kept, "", 0, 0).bars_per_year() == pytest.approx(261, rel=0.01)


def test_the_interval_covers_no_difference_and_finds_a_real_one():
    rng = np.random.default_rng(0)
    a, b = 1000 * np.cumprod(1 + rng.normal(0, 0.02, (2, 1460)), axis=1)
    low, high = interval(a, b, 365, rng)
    assert high - low == pytest.approx(2 * 1.96 * (2 / 4) ** 0.5, rel=0.2)  # four years, unrelated
    assert interval(a, a, 365, rng) == [0, 0]
    assert interval(a * 1.001 ** np.arange(1460), a, 365, rng)[0] > 0.8  # paired, so tight


def test_kdj_on_real_candles(daily):
    lines = kdj(daily).set_axis(daily.index.strftime("%Y-%m-%d"))
    expected = [[13.1226, 16.5453, 6.2771], [17.0724, 21.6637, 7.8899], [48.0712, 64.3634, 15.4868]]
    days = ["2018-12-15", "2021-05-19", "2024-03-17"]
    np.testing.assert_allclose(lines.loc[days], expected, atol=1e-4)
    assert make_features(daily).shape[1] == 14


@pytest.mark.parametrize(
    ("since", "expected"),
    [("2017", [14.7780, 0.9434, -0.8319]), ("2022-11-23", [3.0721, 2.5754, -0.2000])],
)
def test_buy_and_hold_on_real_candles(daily, since, expected):
    close = daily.close[since:]
    held = np.ones(len(close) - 1, int)
    equity = Market(bars(close.shift().bfill().tolist(), close.tolist()), "", 0, 0).equity(1, held)
    figures = measure(equity, held, 365)
    found = [figures[name] for name in ("total_return", "sharpe", "max_drawdown")]
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_rule_that_peeks_at_its_own_bar_earns_nothing_here(daily):
    rule = (daily.close > (daily.high + daily.low) / 2).to_numpy(int)[:-1]
    assert Market(daily, "", 0.001, 0).equity(1, rule)[-1] == pytest.approx(750, abs=15)
