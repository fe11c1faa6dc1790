"""Small environments whose transitions and best returns are known, and ways to read a run."""

import json
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def replay(folder):
    return checkpoint(folder)["parts"]["replay"]


def results(folder):
    return json.loads((folder / "results.json").read_text())


def transitions(folder):
    """The different (obs, reward, next_obs, discount) rows in replay."""
    columns = replay(folder)
    names = "obs", "reward", "next_obs", "discount"
    return set(zip(*(columns[name].flatten().tolist() for name in names), strict=True))


class Counter(gym.Env):
    """Observes and pays the step's number, 1, 2, 3..., and terminates on step `length`."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Discrete(2, start=5)

    def __init__(self, length=3):
        self.length = length

    def observe(self):
        return np.float32([self.t])

    def info(self):
        return {}

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert action in self.action_space
        self.t += 1
        return self.observe(), float(self.t), self.t == self.length, False, self.info()


# For each kind of space: the space, the observation of step t, and its flat form.
ONE_HOT = np.eye(4).tolist()
KINDS = {
    "discrete": (spaces.Discrete(4, start=7), lambda t: 7 + t, lambda t: ONE_HOT[t]),
    "tuple": (
        spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2)]),
        lambda t: (t, 1),
        lambda t: [*ONE_HOT[t], 0, 1],
    ),
    "dict": (
        spaces.Dict(a=spaces.Box(0, 9, (1,)), b=spaces.Discrete(4)),
        lambda t: {"b": t, "a": np.float32([t])},
        lambda t: [t, *ONE_HOT[t]],
    ),
    "grid": (
        spaces.Box(0, 255, (2, 2), np.uint8),
        lambda t: np.uint8([[t, 1], [2, 200]]),
        lambda t: [t, 1, 2, 200],
    ),
    "amounts": (spaces.MultiDiscrete([4, 900]), lambda t: np.array([t, 800]), lambda t: [t, 800]),
    "scalar": (spaces.Box(0, 9, ()), lambda t: np.array(t, np.float32), lambda t: [t]),
}


class Spaced(Counter):
    def __init__(self, kind):
        super().__init__()
        self.observation_space, self.encode, _ = KINDS[kind]

    def observe(self):
        return self.encode(self.t)


class Masked(Counter):
    """Action t is illegal on step t, and an error to play. At the end, nothing is legal."""

    action_space = spaces.Discrete(3)

    def __init__(self, as_list=False):
        super().__init__()
        self.as_list = as_list

    def info(self):
        mask = np.int8((np.arange(3) != self.t) & (self.t < 3))
        return {"action_mask": mask.tolist() if self.as_list else mask}

    def step(self, action):
        assert action != self.t
        return super().step(action)


class Noisy(Counter):
    """Draws from the global generators."""

    def observe(self):
        return np.float32([np.random.rand() + random.random()])


class Broken(Counter):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return (obs * np.nan, reward, *rest) if self.where == "obs" else (obs, np.inf, *rest)


class Chain(gym.Env):
    """Three states in a row. Action 1 goes right, and pays 10 off the end; action 0 quits for 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def __init__(self, obs_unit=1, reward_unit=1):
        self.obs_unit, self.reward_unit = obs_unit, reward_unit

    def observe(self):
        return np.float32(np.arange(3) == self.state) * self.obs_unit

    def reset(self, seed=None, options=None):
        self.state = 0
        return self.observe(), {}

    def step(self, action):
        self.state += action
        reward = 1.0 if action == 0 else 10.0 * (self.state == 3)
        return self.observe(), reward * self.reward_unit, reward > 0, False, {}


class MaskInside(Masked):
    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(3), t=spaces.Box(0, 9, (1,)))

    def observe(self):
        return {"t": np.float32([self.t]), **Masked.info(self)}

    def info(self):
        return {}


class Worded(Counter):
    observation_space = spaces.Text(9)


def tens():
    cartpole = gym.make("CartPole-v1").unwrapped
    return gym.wrappers.TransformReward(cartpole, lambda reward: 10 * reward)


for toy in Counter, Spaced, Masked, MaskInside, Worded, Noisy, Broken, Chain:
    gym.register(f"{toy.__name__}-v0", toy, disable_env_checker=True)
gym.register("CartPoleTens-v0", tens, max_episode_steps=500)
