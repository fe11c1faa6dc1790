"""Small PettingZoo environments with known answers, and helpers for the MADDPG tests."""

import csv
import json
import random
import signal
import time
from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Text
from pettingzoo import ParallelEnv

import maddpg_mpe as m


class Echo(ParallelEnv):
    """Two unlike agents see one sign. `picker` must name it; `slider` must move to 12 + sign."""

    metadata: ClassVar = {"name": "echo"}

    def __init__(self, steps=2, terminate=True, flaw=None, render_mode=None):
        self.possible_agents = list(np.array(["picker", "slider"]))  # NumPy's strings, not Python's
        self.steps, self.terminate, self.flaw = steps, terminate, flaw

    def observation_space(self, agent):
        flawed = {"photo": Box(0, 1, (200, 200, 3)), "text": Text(5), "untrue": Box(0, 1, (4,))}
        return flawed.get(self.flaw, Box(-1, 1, (1 if agent == "picker" else 3,)))

    def action_space(self, agent):
        flawed = {"unbounded": Box(-np.inf, np.inf, (1,)), "multi": MultiDiscrete([2, 2])}
        usual = Discrete(3, start=-1) if agent == "picker" else Box(10.1, 14.1, (1, 1), np.float64)
        return flawed.get(self.flaw, usual)

    def observe(self):
        self.sign = self.rng.choice([-1, 1])
        return {"picker": np.float32([self.sign]), "slider": np.float32([0, 0, self.sign])}

    def reset(self, seed=None, options=None):
        self.rng, self.agents = np.random.RandomState(seed), list(self.possible_agents)
        self.left = self.steps or 1 + seed % 3
        return self.observe(), None  # infos are only needed for a mask

    def step(self, actions):
        assert self.left > 0, "stepped after the end"
        assert all(self.action_space(name).contains(actions[name]) for name in self.agents)
        miss = abs(actions["slider"].item() - 12 - self.sign)
        rewards = {"picker": float(actions["picker"] == self.sign), "slider": 1 - miss}
        rewards["slider"] *= np.nan if self.flaw == "nan" else 1
        if self.flaw == "unpaid":
            del rewards["slider"]
        self.left -= 1
        over = dict.fromkeys(self.agents, self.left == 0)
        never = dict.fromkeys(self.agents, False)
        ends = (over, never) if self.terminate else (never, over)
        return self.observe(), rewards, *ends, {name: {} for name in self.agents}


class Careless(Echo):
    """It ignores its seed, and draws from the global generators, even when it is made."""

    def __init__(self):
        super().__init__()
        self.tilt = random.random() + np.random.rand()

    def observe(self):
        self.sign = random.choice([-1, 1]) * np.random.choice([-1, 1])
        return {"picker": np.float32([self.sign]), "slider": np.float32([0, self.tilt, self.sign])}


class Spoilt(Echo):
    """One observation is NaN: the first of an episode, or the second."""

    def __init__(self, at):
        super().__init__(steps=3)
        self.at = at

    def observe(self):
        obs = super().observe()
        return obs | {"picker": np.float32([np.nan])} if self.left == 3 - self.at else obs


class Endless(Echo):
    """In a greedy check, which plays seed 1, it sends this process SIGTERM and takes 20 s."""

    def reset(self, seed=None, options=None):
        if seed == 1 and signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            Endless.signalled = time.monotonic()
            signal.raise_signal(signal.SIGTERM)
            time.sleep(20)
        return super().reset(seed, options)


def setup(*flags):
    args = m.parse_args(list(flags))
    agents = m.inspect_env(args)
    return args, agents, *m.pick_sides(args, agents)


def smoke(folder, *flags):
    m.main(["--smoke", "--run-dir", str(folder), *map(str, flags)])
    return json.loads((folder / "results.json").read_text())


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def parts(folder):
    return m.load_file(folder / "checkpoint.pt")["parts"]


def table(capsys):
    """The figures that main printed."""
    rows = (line.split() for line in capsys.readouterr().out.splitlines())
    return {row[0]: row[1] for row in rows if len(row) == 2}
