"""Two tasks for dqn_cartpole.py, which played no part in choosing its setting.

PYTHONPATH=benchmarks python dqn_cartpole.py --env-id cartpole_tasks:MilliPendulum-v0
PYTHONPATH=benchmarks python dqn_cartpole.py --env-id cartpole_tasks:Breakout-v0  # needs minatar
"""

import gymnasium as gym
import numpy as np
from gymnasium import wrappers


def milli_pendulum() -> gym.Env:
    """Pendulum-v1 with five torques, and with observations and rewards in thousandths."""
    env: gym.Env = gym.make("Pendulum-v1").unwrapped
    torques = np.linspace(-2, 2, 5, dtype=np.float32)[:, None]
    env = wrappers.TransformAction(env, lambda action: torques[action], gym.spaces.Discrete(5))
    space = gym.spaces.Box(-8000, 8000, (3,))
    env = wrappers.TransformObservation(env, lambda obs: 1000 * obs, space)
    return wrappers.TransformReward(env, lambda reward: 1000 * float(reward))


gym.register("MilliPendulum-v0", f"{__name__}:milli_pendulum", max_episode_steps=200)
breakout = {"game": "breakout", "use_minimal_action_set": True}
gym.register("Breakout-v0", "minatar.gym:BaseEnv", max_episode_steps=2000, kwargs=breakout)
