"""The accounts and the verdict, for positions that the test chooses."""

import numpy as np
import pandas as pd
import pytest
from btc_runs import CANDLES
from gymnasium.utils.env_checker import check_env

import dqn_btc
from dqn_btc import Market, judge, kdj, load_candles, make_features, measure
from rigs.btc_gym import MarketEnv
from rigs.btc_markets import leaks, planted, walk

FEE, SLIP, RATE = 0.002, 0.001, 0.3
MARKET = Market(CANDLES, "", FEE, SLIP, short=True, borrow_rate=RATE)


def bars(opens, closes):
    prices = pd.DataFrame(
        {"open": opens, "close": closes}, CANDLES.index[: len(opens)], dtype=float
    )
    return prices.assign(high=prices.max(axis=1), low=prices.min(axis=1))


def broker(candles, positions):
    """Equity at each close, from cash and coins, one order at a time."""
    cash, coins, held, equity = 1000.0, 0.0, 0, []
    for bar, wanted in zip(candles.itertuples(), positions, strict=True):
        ask, bid = bar.open * (1 + SLIP), bar.open * (1 - SLIP)
        if wanted != held:
            cash += coins * bid * (1 - FEE) if coins > 0 else coins * ask / (1 - FEE)
            coins, held = 0.0, wanted
            if cash > 0 and wanted == 1:
                cash, coins = 0.0, cash * (1 - FEE) / ask
            elif cash > 0 and wanted == -1:
                cash, coins = cash * (2 - FEE), -cash / bid
        if cash + coins * bar.high <= 0:
            cash = coins = 0.0
        cash += min(coins, 0) * bar.close * RATE / 365
        equity.append(max(cash + coins * bar.close, 0))
    return np.array(equity)


@pytest.mark.parametrize("spell", [1, 40])
def test_any_positions_agree_with_a_broker_and_with_their_round_trips(spell):
    held = np.random.default_rng(spell).integers(-1, 2, 240 // spell).repeat(spell)
    expected = broker(CANDLES[560:], held)
    np.testing.assert_allclose(MARKET.equity(560, held), expected, rtol=1e-9)
    trips = dqn_btc.round_trips(MARKET, 560, held)
    assert 1000 * (1 + trips["return"]).prod() == pytest.approx(expected[-1])


def test_round_trips_by_hand():
    candles = bars([100, 100, 110, 121, 110, 100], [100, 105, 115, 100, 100, 90])
    trips = dqn_btc.round_trips(Market(candles, "", 0.01, 0, True), 1, np.array([1, 1, -1, 0, 1]))
    assert trips.side.tolist() == ["long", "short", "long"]
    assert trips.exit_time.fillna("").str[:10].tolist() == ["2015-01-04", "2015-01-05", ""]
    net = np.array([1.21 * 0.99**2 - 1, 0.99 - 110 / 121 / 0.99, 0.9 * 0.99 - 1])
    assert trips.costs.tolist() == pytest.approx([0.21, 1 / 11, -0.1] - net)


@pytest.mark.parametrize("price", ["close", "high", "open"])
def test_an_account_that_reaches_zero_is_closed(price):
    candles = bars([100] * 30, [100] * 30)
    candles.loc["2015-01-06", [*{"high", price}]] = 250
    held = np.array([-1] * (4 if price == "open" else 9) + [1] * 29)[:29]
    market = Market(candles, "", FEE, SLIP, short=True, borrow_rate=RATE)
    assert (
        market.reward(np.arange(29), np.append(0, held[:-1]), held)[4:].tolist() == [-5] + [0] * 24
    )
    expected, (results, table) = broker(candles[1:], held), judge(market, [1, 30], held, 1)
    np.testing.assert_allclose(table.dqn, expected, rtol=1e-9)
    assert "lost everything" in results["verdict"] and not table.position[5:].any()


def test_kdj_and_measures_by_hand():
    lines = kdj(bars([10] * 9, [10] * 8 + [20]))
    assert lines.iloc[7:].values.ravel() == pytest.approx([50] * 3 + [200 / 3, 500 / 9, 800 / 9])
    scores = measure(np.array([900.0, 1080, 810, 1215]), np.array([1, 1, 0, 1]), bars_per_year=2)
    sharpe = 0.0875 / np.std([-0.1, 0.2, -0.25, 0.5], ddof=1) * 2**0.5
    assert [*scores.values()] == pytest.approx([0.215, 1.215**0.5 - 1, sharpe, -0.25, 3, 0.75])
    assert set(measure(np.full(9, 1000.0), np.zeros(9), 365).values()) == {0}


def test_features_are_causal_and_free_of_scale_and_date():
    moved = (CANDLES * 1000).set_axis(CANDLES.index + pd.Timedelta(weeks=500)).assign(K=1)
    np.testing.assert_allclose(make_features(moved[:60]), MARKET.features[:60], atol=1e-9)


@pytest.mark.parametrize(("bar", "yearly"), [("D", 365), ("h", 8760), ("B", 261), ("W", 52.14)])
def test_a_gap_counts_as_time_and_leaves_the_bars_of_a_year_alone(bar, yearly):
    candles = (whole := walk(900, seed=1, bar=bar)).drop(whole.index[400:700])
    results, _ = judge(Market(candles, "", 0, 0), [300, 450, 600], np.ones(300, int), 1)
    assert results["bars_per_year"] == pytest.approx(yearly, rel=0.005)
    growth = whole.close.iloc[-1] / whole.open.iloc[300]
    assert np.log1p(results["strategies"]["dqn"]["cagr"]) == pytest.approx(
        np.log(growth) * yearly / 600, rel=0.01
    )
    first = candles.close.iloc[449] / whole.open.iloc[300]
    assert results["fold_returns"]["buy_and_hold"] == pytest.approx([first - 1, growth / first - 1])


def test_the_interval_is_as_wide_as_theory_says():
    rng = np.random.default_rng(0)
    a, b = 1000 * np.cumprod(1 + rng.normal(0, 0.02, (2, 1460)), axis=1)
    low, high = dqn_btc.sharpe_interval(a, b, 365, rng)
    assert high - low == pytest.approx(2 * 1.96 * (2 / 4) ** 0.5, rel=0.2)  # four years, unrelated


def test_only_timing_that_is_no_luck_wins():
    market = Market(falling := walk(800, seed=3, drift=-0.01), "", 0.001, 0.0005)
    rises = np.array(falling.close > falling.open)[400:]
    words = {"stayed in cash": 0 * rises, "simply held": rises | True, "did worse": ~rises}
    words |= {"may be luck": np.arange(400) % 97 == 50, "beat holding": rises}
    for finding, held in words.items():
        results, _ = judge(market, [400, 800], held.astype(int), 1)
        assert finding in results["verdict"] and results["beats_hold"] == (held is rises)
        ours, chance = (results["strategies"][name] for name in ("dqn", "random"))
        assert (ours["trades"], ours["exposure"]) == (chance["trades"], chance["exposure"])
    assert results["timing_p"] == 1 / 400


def test_every_leak_is_suspect_and_no_honest_column_is():
    hours, days = walk(2400, seed=1, bar="h"), planted(3000, seed=1)
    columns = leaks(hours)
    market = Market(load_candles(hours.assign(**columns), columns), "", 0, 0)
    assert market.suspects == list(columns)
    honest = {"level": days.close, "trend": days.close.pct_change(20), "mood": days.mood}
    honest |= {"new low": days.low == days.low.rolling(5).min(), "glad": days.mood > 1}
    assert not Market(load_candles(days.assign(**honest), honest), "", 0, 0).suspects


@pytest.mark.parametrize("peek", [lambda x: x.shift(-1) / x, lambda x: x / x.mean()])
def test_an_edit_that_looks_ahead_is_suspect(monkeypatch, peek):
    monkeypatch.setattr(
        dqn_btc, "make_features", lambda x: make_features(x).assign(a=peek(x.close))
    )
    assert Market(CANDLES, "", 0, 0).suspects == ["a"]


def test_the_gymnasium_market_pays_what_the_backtest_counts():
    check_env(env := MarketEnv(MARKET, train_end=400), skip_render_check=True)
    env.reset(seed=1)
    paid = env.reward_unit * np.cumsum([env.step(i % 7 % 4)[1] for i in range(200)])
    np.testing.assert_allclose(1000 * np.exp(paid), MARKET.equity(env.bars[1], env.held[1:]))


def test_known_values_on_real_candles(real_data):
    names = ["PriceChange", "MeanPrice", "K"]
    daily = load_candles(real_data / "candles/BTCUSDT-1d-2017-2024.csv", names)
    assert Market(daily, "", 0, 0).suspects == ["PriceChange"]
    np.testing.assert_allclose(kdj(daily).loc["2021-05-19"], [[17.0724, 21.6637, 7.8899]], 1e-5)
    market, held = Market(daily.assign(open=daily.close.shift()), "", 0, 0), np.ones(2405, int)
    total, _, sharpe, drawdown, *_ = measure(market.equity(1, held), held, 365).values()
    assert [total, sharpe, drawdown] == pytest.approx([14.7780, 0.9434, -0.8319], abs=1e-4)
