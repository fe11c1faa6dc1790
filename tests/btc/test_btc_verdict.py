"""The verdict and its baselines, for positions that the test chooses."""

import numpy as np
import pytest
from btc_runs import CANDLES, no_pictures  # noqa: F401
from btc_synthetic import against_the_rule, ar1_candles

from dqn_btc import Market, judge, measure, random_positions, timing_p

FALLING = ar1_candles(800, 0, seed=3, drift=-0.01)


def verdict(folder, candles, positions):
    market = Market(candles, "", 0.001, 0.0005)
    return judge(market, [400, 800], np.array(positions, int), 1, folder)


def test_timing_p_is_the_share_of_all_shifts_that_do_as_well():
    market, rng = Market(CANDLES, "", 0.001, 0.0005, short=True), np.random.default_rng(0)
    positions = rng.integers(-1, 2, 20).repeat(5)
    shifted = [np.concatenate([positions[i:], positions[:i]]) for i in range(100)]
    scores = np.array([measure(market.equity(700, p), p, 365)["sharpe"] for p in shifted])
    assert 0.01 < timing_p(market, 700, positions, rng) == (scores >= scores[0]).mean() < 1


def test_staying_out_of_a_falling_market_is_no_skill(tmp_path):
    results = verdict(tmp_path, FALLING, [0] * 400)
    assert results["sharpe_difference"]["low"] > 0 and not results["beats_hold"]
    assert "it stayed in cash" in results["verdict"] and results["timing_p"] == 1
    assert (results["round_trips"], results["win_rate"]) == (0, None)
    assert (tmp_path / "trades.csv").read_text().startswith("side,entry_time")


def test_nor_is_staying_mostly_out(tmp_path):
    results = verdict(tmp_path, FALLING, np.arange(400) % 97 == 50)
    assert results["sharpe_difference"]["low"] > 0 and results["timing_p"] > 0.05
    assert "timing may be luck" in results["verdict"] and not results["beats_hold"]


def test_holding_is_called_holding(tmp_path):
    results = verdict(tmp_path, CANDLES, [1] * 400)
    assert "it simply held" in results["verdict"] and results["timing_p"] == 1


def test_foresight_wins_and_its_opposite_loses(tmp_path):
    rises = (CANDLES.close > CANDLES.open)[400:]
    results = verdict(tmp_path, CANDLES, rises)
    assert results["beats_hold"] and results["timing_p"] == 1 / 400
    assert "beat holding" in results["verdict"] and "timing p 0.0025" in results["verdict"]
    assert "did worse" in verdict(tmp_path, CANDLES, ~rises)["verdict"]


def test_random_has_the_agents_trades_and_exposure_on_each_side():
    market, rng = Market(CANDLES, "", 0, 0, short=True), np.random.default_rng(0)
    for sides in [[0], [1], [1, 0], [1, 1, 1, 0], [-1, 0, 1], [-1, 1]] * 3:
        like = rng.choice(sides, 40).repeat(5)
        drawn = random_positions(market, 600, like, rng)
        assert sorted(drawn) == sorted(like)
        assert abs(np.diff(drawn, prepend=0)).sum() == abs(np.diff(like, prepend=0)).sum()
        assert (drawn != like).any() == (len(set(sides)) > 1)


def test_an_agent_on_a_falling_random_walk_claims_nothing():
    results, _ = against_the_rule(FALLING, ["--epochs", "20", "--folds", "2"])
    assert "it stayed in cash" in results["verdict"] and not results["beats_hold"]
    assert results["strategies"]["buy_and_hold"]["total_return"] == pytest.approx(-1, abs=0.1)
