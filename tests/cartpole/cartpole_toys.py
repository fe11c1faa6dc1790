"""Small environments whose transitions and best returns are known, and ways to read a run."""

import json
import random

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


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

    def __init__(self, as_list=False, width=3):
        super().__init__()
        self.as_list, self.width = as_list, width

    def info(self):
        mask = np.int8((np.arange(self.width) != self.t) & (self.t < 3))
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


class VectorCounter(gym.vector.VectorEnv):
    """Counters that take no time limit, and write every result into the same arrays."""

    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, num_envs, mode="NEXT_STEP", length=3):
        self.num_envs, self.length, self.mode = num_envs, length, mode
        self.metadata = {"autoreset_mode": AutoresetMode[mode]}
        self.obs, self.reward = np.zeros((num_envs, 1), np.float32), np.zeros(num_envs)
        self.ended = np.zeros(num_envs, bool)

    def reset(self, seed=None, options=None):
        chosen = options["reset_mask"] if options else slice(None)
        self.obs[chosen], self.ended[chosen] = 0, False
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        if self.mode == "NEXT_STEP":
            self.obs[self.ended] = 0
        self.reward[:], self.ended[:] = self.obs[:, 0], self.obs[:, 0] == self.length
        info = {}
        if self.mode == "SAME_STEP":
            info = {"final_obs": self.obs.copy()}
            self.obs[self.ended] = 0
        return self.obs, self.reward, self.ended, np.zeros_like(self.ended), info


def same_step_masked(num_envs, max_episode_steps):
    def make():
        return gym.wrappers.TimeLimit(Masked(), max_episode_steps)

    return gym.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)


def needs_an_extra():
    raise gym.error.DependencyNotInstalled("Cogs is not installed:\nrun `pip install cogs`")


for toy in Counter, Spaced, Masked, Noisy, Broken, Chain:
    gym.register(f"{toy.__name__}-v0", toy)
gym.register("VectorCounter-v0", vector_entry_point=VectorCounter, max_episode_steps=50)
gym.register("SameStepMasked-v0", vector_entry_point=same_step_masked)
gym.register("NeedsExtra-v0", needs_an_extra)
