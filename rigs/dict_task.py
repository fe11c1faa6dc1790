"""A task with a Dict observation: --env-id rigs.dict_task:Doors-v0"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Observation = dict[str, int | np.ndarray]
Info = dict[str, object]


class Doors(gym.Env):
    """Pays for the door that the sign names. The doors are numbered from 1."""

    def __init__(self) -> None:
        self.action_space = spaces.Discrete(3, start=1)
        self.observation_space = spaces.Dict(
            sign=spaces.Discrete(3, start=1),
            wind=spaces.Box(-5, 5, (2,)),
            lamps=spaces.MultiDiscrete([2, 3]),
        )

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Observation, Info]:
        """Show a new sign. The wind and the lamps are noise."""
        super().reset(seed=seed)
        rng = self.np_random
        self.sign = int(rng.integers(1, 4))
        wind = rng.uniform(-5, 5, 2).astype(np.float32)
        lamps = rng.integers([2, 3])
        return {"sign": self.sign, "wind": wind, "lamps": lamps}, {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, Info]:
        """Pay 1 for the right door, and show a new sign. Only the time limit ends an episode."""
        reward = float(action == self.sign)
        obs, _ = self.reset()
        return obs, reward, False, False, {}


gym.register("Doors-v0", f"{__name__}:Doors", max_episode_steps=10)
