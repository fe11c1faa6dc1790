"""A task with a Dict observation: --env-id rigs.dict_task:Doors-v0"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Doors(gym.Env):
    """Pays for the door that the sign names. The doors are numbered from 1."""

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(3, start=1)
        self.observation_space = spaces.Dict(
            sign=spaces.Discrete(3, start=1),
            wind=spaces.Box(-5, 5, (2,)),
            lamps=spaces.MultiDiscrete([2, 3]),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        rng = self.np_random
        self.sign = int(rng.integers(1, 4))
        wind = rng.uniform(-5, 5, 2).astype(np.float32)
        return {"sign": self.sign, "wind": wind, "lamps": rng.integers([2, 3])}, {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        reward = float(action == self.sign)
        return self.reset()[0], reward, False, False, {}


gym.register("Doors-v0", f"{__name__}:Doors", max_episode_steps=10)
