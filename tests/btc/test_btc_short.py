"""Short positions and round trips, against a broker's books kept here."""

import numpy as np
import pandas as pd
import pytest
import torch
from btc_runs import CANDLES, bars, no_pictures, outputs, train  # noqa: F401
from btc_synthetic import against_the_rule, ar1_candles

import dqn_btc
from dqn_btc import Market

FEE, SLIP, RATE = 0.002, 0.001, 0.3
TERMS = ["--short", "--fee", str(FEE), "--slippage", str(SLIP), "--borrow-rate", str(RATE)]
MARKET = Market(CANDLES, "", FEE, SLIP, short=True, borrow_rate=RATE)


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
                coins = -cash / bid
                cash -= coins * bid * (1 - FEE)
        if cash + coins * bar.high <= 0:
            cash = coins = 0.0
        cash += min(coins, 0) * bar.close * RATE / 365
        equity.append(max(cash + coins * bar.close, 0))
    return np.array(equity)


@pytest.mark.parametrize("spell", [1, 3, 40])
def test_any_positions_agree_with_the_broker(spell):
    rng = np.random.default_rng(spell)
    for start in (1, 200, 560):
        positions = rng.integers(-1, 2, 240 // spell).repeat(spell)
        expected = broker(CANDLES[start : start + 240], positions)
        np.testing.assert_allclose(MARKET.equity(start, positions), expected, rtol=1e-9)


def test_a_short_holds_its_coins_and_not_its_leverage():
    market = Market(bars([100, 100, 50, 100], [100, 50, 100, 80]), "", 0, 0, short=True)
    assert market.equity(1, np.array([-1, -1, -1])) == pytest.approx([1500, 1000, 1200])


def test_a_year_of_borrowing_costs_the_rate():
    market = Market(bars([5] * 366, [5] * 366), "", 0, 0, short=True, borrow_rate=0.07)
    assert market.equity(1, np.full(365, -1))[-1] == pytest.approx(930)


@pytest.mark.parametrize("how", ["close", "high", "open of the bar that buys back"])
def test_an_account_that_reaches_zero_is_closed(tmp_path, how):
    candles = bars([100] * 30, [100] * 30)
    for price in ("high", how.split()[0]):
        candles.loc[candles.index[5], price] = 250
    positions = np.array([-1] * (4 if "buys" in how else 9) + [1] * 29)[:29]
    market = Market(candles, "", FEE, SLIP, short=True, borrow_rate=RATE)
    results = dqn_btc.judge(market, [1, 30], positions, 1, tmp_path)
    backtest = pd.read_csv(tmp_path / "backtest.csv")
    np.testing.assert_allclose(backtest.equity, broker(candles[1:], positions), rtol=1e-9)
    assert backtest.equity[:4].all() and not backtest.equity[4:].any()
    assert not backtest.position[5:].any()
    assert results["strategies"]["dqn"]["total_return"] == -1 and not results["beats_hold"]
    assert "lost everything" in results["verdict"]
    trips = pd.read_csv(tmp_path / "trades.csv")
    assert trips["return"].tolist() == [-1]
    reward = market.reward(np.arange(29), np.append(0, positions[:-1]), positions)
    assert reward[4] == -5 and not reward[5:].any()


def test_an_episodes_rewards_add_up_to_the_brokers_equity():
    features = torch.tensor(MARKET.features.to_numpy(np.float32))
    agent = dqn_btc.Agent(dqn_btc.parse_args(TERMS), MARKET, features, 300)
    dqn_btc.explore(agent, MARKET, features, 3, np.random.default_rng(0))
    for episode in agent.replay.rows.reshape(3, 200, 4):
        t, position, action = episode.T[:3].astype(int)
        held = dqn_btc.NEXT_POSITION[position, action]
        assert set(held) == {-1, 0, 1} and (position[1:] == held[:-1]).all()
        paid = np.cumsum(episode[:, 3] * agent.replay.unit)
        np.testing.assert_allclose(1000 * np.exp(paid), broker(CANDLES.iloc[t + 1], held), 1e-5)


def test_round_trips_by_hand():
    candles = bars([100, 100, 110, 121, 110, 100], [100, 105, 115, 100, 100, 90])
    trips = dqn_btc.round_trips(Market(candles, "", 0.01, 0, True), 1, np.array([1, 1, -1, 0, 1]))
    assert trips.side.tolist() == ["long", "short", "long"]
    assert trips.entry_time.str[:10].tolist() == ["2020-01-02", "2020-01-04", "2020-01-06"]
    assert trips.exit_time.fillna("").str[:10].tolist() == ["2020-01-04", "2020-01-05", ""]
    assert trips.entry_price.tolist() == [100, 121, 100]
    assert trips.exit_price.tolist() == [121, 110, 90]
    net = np.array([1.21 * 0.99**2 - 1, 0.99 - 110 / 121 / 0.99, 0.9 * 0.99 - 1])
    assert trips["return"].tolist() == pytest.approx(net)
    assert trips.costs.tolist() == pytest.approx([0.21, 1 / 11, -0.1] - net)


def test_a_run_with_shorts_books_reports_resumes_and_predicts(tmp_path, capsys):
    run = tmp_path / "run"
    backtest, results = train(run, CANDLES, *TERMS, "--learning-rate", "0.01")
    assert set(backtest.position) >= {-1, 1}
    np.testing.assert_allclose(backtest.equity, broker(CANDLES[400:], backtest.position), 1e-9)
    trips = pd.read_csv(run / "trades.csv")
    assert 1000 * (1 + trips["return"]).prod() == pytest.approx(backtest.equity.iloc[-1])
    assert results["win_rate"] == (trips["return"] > 0).mean()
    assert f"{results['win_rate']:.0%} of {len(trips)} round trips" in capsys.readouterr().out
    lines = dqn_btc.kdj(CANDLES).shift()[400:]
    crossover = broker(CANDLES[400:], np.where(lines.K > lines.D, 1, -1))[-1]
    assert results["strategies"]["kdj"]["total_return"] == pytest.approx(crossover / 1000 - 1)

    dqn_btc.main(["--resume", str(run)])
    assert outputs(run)[0].equals(backtest)
    capsys.readouterr()
    dqn_btc.main(["--predict", str(run)])
    action = dqn_btc.load_policy(run)([*dqn_btc.make_features(CANDLES).iloc[-1], -1])
    order = ["buy back, then buy", "hold", "buy back", "hold"][action]
    assert f"if you are short:   {order}\n" in capsys.readouterr().out


@pytest.mark.slow
def test_shorts_earn_more_on_a_planted_signal():
    candles, flags = ar1_candles(2000, 0.5, seed=1), ["--folds", "1", "--epochs", "30"]
    long_only, both = (against_the_rule(candles, flags + more)[0] for more in ([], ["--short"]))
    assert both["strategies"]["dqn"]["sharpe"] > 1.15 * long_only["strategies"]["dqn"]["sharpe"] > 2
