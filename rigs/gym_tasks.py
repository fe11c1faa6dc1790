"""Tasks that pay for naming what they show: --env-id rigs.gym_tasks:Rows-v0"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Info = dict[str, object]


class Rows(gym.Env):
    """Lights one of three rows on a screen like MinAtar's."""

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0, 1, (10, 10, 4), bool)
        self.action_space = spaces.Discrete(3)

    def show(self) -> np.ndarray:
        """What the agent sees of the answer."""
        screen = np.zeros((10, 10, 4), bool)
        screen[3 * self.answer] = True
        return screen

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, Info]:
        """Draw a new answer, and show it."""
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(3))
        return self.show(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Info]:
        """Pay 1 for the answer, and show a new one. Only the time limit ends an episode."""
        reward = float(action == self.answer)
        obs, _ = self.reset()
        return obs, reward, False, False, {}


class Dials(Rows):
    """Shows the answer on one dial, and noise on the other."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.MultiDiscrete([3, 5])

    def show(self) -> np.ndarray:
        """What the agent sees of the answer."""
        return np.array([self.answer, self.np_random.integers(5)])


gym.register("Rows-v0", f"{__name__}:Rows", max_episode_steps=10)
gym.register("Dials-v0", f"{__name__}:Dials", max_episode_steps=10)
