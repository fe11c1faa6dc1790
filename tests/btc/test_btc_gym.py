import numpy as np
import pytest
from btc_gym import MarketEnv
from btc_runs import CANDLES
from gymnasium.utils.env_checker import check_env

from dqn_btc import BUY, SELL, Market


@pytest.mark.parametrize("short", [False, True])
def test_the_environment_passes_check_env_and_pays_what_the_backtest_counts(short):
    market = Market(CANDLES, "", 0.001, 0.0005, short, 0.1)
    env = MarketEnv(market, train_end=400)
    check_env(env, skip_render_check=True)
    env.reset(seed=1)
    env.action_space.seed(1)
    steps = [env.step(env.action_space.sample()) for _ in range(200)]
    assert [step[3] for step in steps] == [False] * 199 + [True] and env.bars[-1] < 400
    assert len(set(env.held)) == 2 + short
    paid = env.reward_unit * np.cumsum([step[1] for step in steps])
    np.testing.assert_allclose(1000 * np.exp(paid), market.equity(env.bars[1], env.held[1:]))


def test_a_policy_decides_on_one_bar_and_holds_in_the_next():
    env = MarketEnv(Market(CANDLES, "", 0, 0), train_end=400)
    held = env.positions(lambda obs: np.where(obs[:, 3] > 0, BUY, SELL), start=400)
    move = env.market.features.close
    assert held.tolist() == (move > move[:400].mean())[399:-1].tolist()
