"""The accounts and the verdict, for positions that the test chooses."""

import numpy as np
import pandas as pd
import pytest
from btc_runs import CANDLES, account, broker, holding, verdict
from gymnasium.utils.env_checker import check_env

import dqn_btc
from dqn_btc import Market, find_suspects, kdj, load_candles, make_features, measure
from rigs import btc_markets
from rigs.btc_gym import MarketEnv
from rigs.btc_markets import leaks, planted, walk

FEE, SLIP, RATE = 0.002, 0.001, 0.3
MARKET = Market(CANDLES, "", FEE, SLIP, short=True, borrow_rate=RATE)


def bars(opens, closes):
    prices = pd.DataFrame(
        {"open": opens, "close": closes}, CANDLES.index[: len(opens)], dtype=float
    )
    return prices.assign(high=prices.max(axis=1), low=prices.min(axis=1))


@pytest.mark.parametrize("spell", [1, 40])
def test_any_positions_agree_with_a_broker_and_with_their_round_trips(spell):
    held = np.random.default_rng(spell).integers(-1, 2, 240 // spell).repeat(spell)
    expected = broker(CANDLES[560:], held, FEE, SLIP, RATE)
    np.testing.assert_allclose(MARKET.equity(560, held), expected, rtol=1e-9)
    trips = dqn_btc.round_trips(account(MARKET, 560, held))
    assert 1000 * (1 + trips["return"]).prod() == pytest.approx(expected[-1])


def test_round_trips_by_hand():
    candles = bars([100, 100, 110, 121, 110, 100], [100, 105, 115, 100, 100, 90])
    trips = dqn_btc.round_trips(account(Market(candles, "", 0.01, 0, True), 1, [1, 1, -1, 0, 1]))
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
    assert market.reward(np.array([4]), -1, held[4]) == [-5]
    assert np.isfinite(market.for_every_move(market.reward, np.arange(29))).all()
    ours = account(market, 1, held)
    np.testing.assert_allclose(ours.equity, broker(candles[1:], held, FEE, SLIP, RATE), rtol=1e-9)
    assert "lost everything" in verdict(ours)["verdict"] and not ours.held[5:].any()


@pytest.mark.parametrize("before", [0, 1, -1])
@pytest.mark.parametrize("after", [0, 1, -1])
def test_a_reward_is_what_a_broker_would_count(before, after):
    first, second = broker(CANDLES[50:52], [before, after], FEE, SLIP, RATE)
    assert MARKET.reward(np.array([50]), before, after) == pytest.approx(np.log(second / first))


def test_kdj_and_measures_by_hand():
    lines = kdj(bars([10] * 9, [10] * 8 + [20]))
    assert lines.iloc[7:].values.ravel() == pytest.approx([50] * 3 + [200 / 3, 500 / 9, 800 / 9])
    equity = pd.Series([900.0, 1080, 810, 1215], CANDLES.index[1:5])
    scores = measure([dqn_btc.Account(MARKET, 1, np.array([1, 1, 0, 1]), equity)])
    sharpe = 0.0875 / np.std([-0.1, 0.2, -0.25, 0.5], ddof=1) * 365**0.5
    cagr = 1.215 ** (365 / 4) - 1
    assert [*scores.values()] == pytest.approx([0.215, cagr, sharpe, -0.25, 3, 0.75])
    assert set(measure([account(MARKET, 1, np.zeros(9))]).values()) == {0}


def test_features_are_causal_and_free_of_scale_and_date():
    moved = (CANDLES * 1000).set_axis(CANDLES.index + pd.Timedelta(weeks=500)).assign(K=1)
    np.testing.assert_allclose(make_features(moved[:60]), MARKET.features[:60], atol=1e-9)


@pytest.mark.parametrize(("bar", "yearly"), [("D", 365), ("h", 8760), ("B", 261), ("W", 52.14)])
def test_a_gap_counts_as_time_and_leaves_the_bars_of_a_year_alone(bar, yearly):
    candles = (whole := walk(900, seed=1, bar=bar)).drop(whole.index[400:700])
    results = verdict(account(Market(candles, "", 0, 0), 300, np.ones(300)), folds=[450])
    assert results["bars_per_year"] == pytest.approx(yearly, rel=0.005)
    growth = whole.close.iloc[-1] / whole.open.iloc[300]
    assert np.log1p(results["strategies"]["dqn"]["cagr"]) == pytest.approx(
        np.log(growth) * yearly / 600, rel=0.01
    )
    first = candles.close.iloc[449] / whole.open.iloc[300]
    assert results["fold_returns"]["buy_and_hold"] == pytest.approx([first - 1, growth / first - 1])


def test_hours_left_out_and_any_weekend_lower_the_bars_of_a_year():
    hours = pd.date_range("2020", periods=8760, freq="h")
    kept = hours[np.random.default_rng(0).random(8760) < 0.6]
    assert dqn_btc.bars_per_year(kept) == pytest.approx(len(kept), rel=0.002)
    days = pd.date_range("2015", periods=1400)
    assert dqn_btc.bars_per_year(days[~days.day_of_week.isin([3, 4])]) == pytest.approx(261, abs=1)


def test_the_interval_is_as_wide_as_theory_says():
    a, b = ([holding(walk(1461, seed))] for seed in (1, 2))
    _, low, high = dqn_btc.sharpe_lead(a, b, np.random.default_rng(0))
    assert high - low == pytest.approx(2 * 1.96 * (2 / 4) ** 0.5, rel=0.2)  # four years, unrelated


def test_only_timing_that_is_no_luck_and_makes_money_wins():
    falling, flat = (Market(walk(800, 3, drift=x), "", 0.001, 0.0005) for x in (-0.01, 0))
    is_right = np.random.default_rng(0).random(400) < 0.68  # as often as an honest trader
    calls, sharp = ((x.close > x.open)[400:] == is_right for x in (falling, flat))
    cases = {
        "stayed in cash": (falling, np.zeros(400)),
        "simply held": (falling, np.ones(400)),
        "did worse": (flat, ~sharp),
        "may be luck": (falling, np.arange(400) % 97 == 50),
        "cash did better": (falling, calls),
        "beat holding": (flat, sharp),
    }
    for finding, (market, held) in cases.items():
        results = verdict(account(market, 400, held))
        assert finding in results["verdict"] and results["beats_hold"] == (held is sharp)
        ours, chance = (results["strategies"][name] for name in ("dqn", "random"))
        assert (ours["trades"], ours["exposure"]) == (chance["trades"], chance["exposure"])
    assert results["timing_p"] == 1 / 400


def test_every_leak_is_suspect_and_no_honest_column_is(monkeypatch):
    monkeypatch.setattr(dqn_btc, "looking_ahead", lambda market: [])
    hours, days = walk(2400, seed=1, bar="h"), planted(3000, seed=1)
    columns = leaks(hours)
    assert find_suspects([holding(load_candles(hours.assign(**columns), columns))]) == [*columns]
    honest = {"level": days.close, "trend": days.close.pct_change(20), "mood": days.mood}
    honest |= {"new low": days.low == days.low.rolling(5).min(), "glad": days.mood > 1}
    assert not find_suspects([holding(load_candles(days.assign(**honest), honest))])


def test_an_agent_that_foresees_too_much_has_no_win_and_an_honest_one_a_conditional_one():
    days = btc_markets.with_label(planted(2400, seed=1))
    market = Market(load_candles(days, ["label"]), "", 0.001, 0.0005)
    obeys = days.label.map({1: 1, 2: 0}).ffill()[1199:-1]
    results = verdict(account(market, 1200, obeys))
    assert results["sharpe_difference"]["low"] > 0 and results["foresight"] > 0.4
    assert results["suspect_inputs"] == ["label"] and not results["beats_hold"]

    market = Market(load_candles(days, ["mood"]), "", 0.001, 0.0005)
    results = verdict(account(market, 1200, days.mood[1199:-1] > 0))
    assert results["beats_hold"] and results["only_if_known_at_close"] == ["mood"]
    assert "only if every value of mood was known" in results["verdict"]


def test_rounded_prices_and_a_bounce_pay_what_they_seem_to_give():
    for candles in btc_markets.rounded(1500, seed=1), btc_markets.thin(1500, seed=1):
        market = Market(candles, "", 0.001, 0.0005)
        move = candles.close.pct_change().to_numpy()[749:-1, None].repeat(2, axis=1)
        move = np.sign(move) * (abs(move) > 0.008)
        fades = market.obey(1 + move.astype(int), 750)  # buy after a fall, and sell after a rise
        assert broker(candles[750:], fades, 0.001, 0.0005)[-1] > 1200
        assert market.equity(750, np.array(fades))[-1] < 1000
    assert market.slip[500:].mean() == pytest.approx(0.01, rel=0.15)
    for each in dqn_btc.baselines(account(market, 750, fades), np.random.default_rng(0)).values():
        assert (candles.volume[750:][np.diff(each.held, prepend=0) != 0] > 0).all()


def test_a_spread_shows_with_thirty_trades_in_a_bar():
    rng = np.random.default_rng(0)
    trades = np.exp(rng.normal(0, 0.002, 60_000).cumsum() + rng.choice([-0.005, 0.005], 60_000))
    candles = pd.Series(trades, pd.date_range("2020", periods=60_000, freq="2min")).resample("h")
    candles = candles.ohlc()
    assert dqn_btc.least_slippage(candles)[1000:].mean() == pytest.approx(0.005, rel=0.25)


def test_a_true_reversal_and_a_source_with_no_volume_cost_no_more():
    market = Market(walk(3000, seed=1, echo=-0.3).round(2).assign(volume=0), "", 0, 0)
    assert not market.slip.any() and market.traded.all()


PEEKS = {
    "whole mean": lambda x: x.close / x.close.mean(),
    "swing low": btc_markets.swing_low,
    "four-hour close": btc_markets.four_hour_close,
    "rare crash": lambda x: (x.close.shift(-1) / x.close < 0.92).astype(float),
}


@pytest.mark.parametrize("bars", [800, 8000])
def test_an_edit_that_looks_ahead_is_found(monkeypatch, bars):
    def edited(candles):
        honest = pd.DataFrame(
            {"peak": candles.close.cummax(), "mean": candles.close.ewm(99).mean()}
        )
        return honest.assign(**{name: peek(candles) for name, peek in PEEKS.items()})

    monkeypatch.setattr(dqn_btc, "make_features", edited)
    assert set(dqn_btc.looking_ahead(Market(walk(bars, 5, bar="h"), "", 0, 0))) == set(PEEKS)


def test_the_gymnasium_market_pays_what_the_backtest_counts():
    check_env(env := MarketEnv(MARKET, train_end=400), skip_render_check=True)
    env.reset(seed=1)
    start, actions = env.bar + 1, np.arange(200) % 7 % 4
    paid = env.reward_unit * np.cumsum([env.step(action)[1] for action in actions])
    held = np.array(MARKET.obey(actions[:, None].repeat(3, axis=1), start))
    np.testing.assert_allclose(1000 * np.exp(paid), MARKET.equity(start, held))
    assert env.positions(lambda obs: np.zeros(len(obs), int), 700).tolist() == [1] * 100


def test_known_values_on_real_candles(real_data):
    names = ["PriceChange", "MeanPrice", "K"]
    daily = load_candles(real_data / "candles/BTCUSDT-1d-2017-2024.csv", names)
    assert find_suspects([holding(daily)]) == ["PriceChange"]
    np.testing.assert_allclose(kdj(daily).loc["2021-05-19"], [[17.0724, 21.6637, 7.8899]], 1e-5)
    total, _, sharpe, drawdown, *_ = measure(
        [holding(daily.assign(open=daily.close.shift()))]
    ).values()
    assert [total, sharpe, drawdown] == pytest.approx([14.7780, 0.9434, -0.8319], abs=1e-4)
