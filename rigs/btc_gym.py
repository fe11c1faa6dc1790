"""dqn_btc.py's market as a Gymnasium environment, for any other library to train on."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np

from dqn_btc import EPISODE_BARS, HOLD, LARGEST_INPUT, NEXT_POSITION, POSITIONS, Market, moves

LEAST_DEVIATION = 1e-12  # a feature that varies no more than this is constant, and is shown as 0
LEAST_REWARD_UNIT = 1e-4  # so that a flat market does not divide by 0

Info = dict[str, object]


class MarketEnv(gym.Env):
    """Episodes from random starts in the bars before `train_end`, with the script's own scaling.

    An observation is the standardised features and then the position. Actions are the script's.
    """

    def __init__(self, market: Market, train_end: int) -> None:
        self.market = market
        self.train_end = train_end
        seen = market.features[:train_end]
        deviation = seen.std().where(seen.std() > LEAST_DEVIATION)
        scaled = (market.features - seen.mean()) / deviation
        self.inputs = scaled.fillna(0).clip(-LARGEST_INPUT, LARGEST_INPUT).to_numpy(np.float32)
        returns = np.log(market.close / market.open)[1:train_end]
        self.reward_unit = max(returns.std(), LEAST_REWARD_UNIT)
        bars = np.arange(train_end - 1)
        # Both are indexed by bar, position and action.
        self.rewards = market.for_every_move(market.reward, bars) / self.reward_unit
        self.ruins = np.isneginf(market.for_every_move(market.growth, bars))
        self.num_positions, num_actions = moves(market.short).shape
        shape = (self.inputs.shape[1] + 1,)
        self.observation_space = gym.spaces.Box(-LARGEST_INPUT, LARGEST_INPUT, shape)
        self.action_space = gym.spaces.Discrete(num_actions)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, Info]:
        """Start in cash, at a random bar."""
        super().reset(seed=seed)
        self.bar = self.np_random.integers(self.train_end - EPISODE_BARS)
        self.last_bar = self.bar + EPISODE_BARS
        self.position = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        """Trade at the next open. Ruin terminates an episode, and its last bar truncates it."""
        if not self.market.traded[self.bar + 1]:
            action = HOLD  # no order can fill
        move = self.bar, self.position, action
        self.position = NEXT_POSITION[self.position, action]
        self.bar += 1
        reward = float(self.rewards[move])
        terminated = bool(self.ruins[move])
        truncated = bool(self.bar == self.last_bar)
        return self.observe(), reward, terminated, truncated, {}

    def observe(self) -> np.ndarray:
        """This bar's features, and then the position: -1 in cash, 1 long and -3 short."""
        return np.append(self.inputs[self.bar], np.float32(2 * self.position - 1))

    def positions(self, policy: Callable[[np.ndarray], np.ndarray], start: int) -> np.ndarray:
        """What a policy, from a batch of observations to actions, holds from bar `start` on."""
        inputs = self.inputs[start - 1 : -1]
        actions = []
        for position in POSITIONS[: self.num_positions]:
            obs = np.insert(inputs, inputs.shape[1], 2 * position - 1, axis=1)
            actions.append(policy(obs))
        return np.array(self.market.obey(np.stack(actions, axis=1), start))
