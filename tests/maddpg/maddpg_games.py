"""Games of the kinds that users bring, each with a known best return and strict about the rules."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv
from pettingzoo.classic import rps_v2
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

SIGHTS = {  # a space, and how it shows a sign of 0, 1 or 2
    "flat": (Box(0, 1, (3,)), lambda sign: np.eye(3, dtype=np.float32)[sign]),
    "discrete": (Discrete(3, start=5), lambda sign: 5 + sign),
    "grid": (Box(0, 255, (2, 2, 1), np.uint8), lambda sign: 255 * np.eye(4)[sign].reshape(2, 2, 1)),
    "dict": (
        Dict({"at": Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]), "fuel": Box(0, 1, ())}),
        lambda sign: {"fuel": 0.5, "at": (np.array([1, sign]), np.array([0, 1]))},
    ),
}


class Signs(ParallelEnv):
    """Each agent earns 1 at each step of its life for naming a sign that only it sees."""

    metadata: ClassVar = {"name": "signs"}

    def __init__(self, sight="flat", lives=(2, 2), cut=False, scale=1, shift=0):
        self.possible_agents = [f"player_{i}" for i in range(len(lives))]
        self.lives = dict(zip(self.possible_agents, lives, strict=True))
        self.space, self.show = SIGHTS[sight]
        self.cut, self.scale, self.shift = cut, scale, shift

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return Discrete(3)

    def observe(self):
        self.signs = {name: int(self.rng.integers(3)) for name in self.agents}
        obs = {name: self.show(sign) for name, sign in self.signs.items()}
        if self.space is SIGHTS["flat"][0]:
            obs = {name: self.scale * seen + self.shift for name, seen in obs.items()}
        return obs, {name: {} for name in obs}

    def pay(self, name, action):
        return float(action == self.signs[name])

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.time = np.random.default_rng(seed), self.possible_agents[:], 0
        return self.observe()

    def step(self, actions):
        assert list(actions) == self.agents, "an action for an agent that has finished"
        rewards = {name: self.pay(name, action) for name, action in actions.items()}
        self.time += 1
        obs, infos = self.observe()
        over = {name: self.time == self.lives[name] for name in actions}
        never = dict.fromkeys(actions, False)
        self.agents = [name for name in actions if not over[name]]
        return obs, rewards, *((never, over) if self.cut else (over, never)), infos


class Aim(Signs):
    """The same with a slider, which pays 1 less its distance from the sign."""

    def action_space(self, agent):
        return Box(-0.5, 2.5, (1,))

    def pay(self, name, action):
        return 1 - abs(action.item() - self.signs[name])


class Common(Signs):
    """Everyone who is still playing gets the team's earnings."""

    def __init__(self):
        super().__init__(lives=(1, 3))

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, dict.fromkeys(rewards, sum(rewards.values())), *rest


class Masked(Signs):
    """The action that is the sign is barred. The highest legal one earns 1."""

    def __init__(self, place, **kwargs):
        super().__init__(**kwargs)
        self.place = place

    def observation_space(self, agent):
        whole = Dict({"observation": self.space, "action_mask": MultiBinary(3)})
        return whole if self.place == "dict" else self.space

    def observe(self):
        obs, infos = super().observe()
        masks = {name: np.int8(np.arange(3) != sign) for name, sign in self.signs.items()}
        if self.place == "info":
            return obs, {name: {"action_mask": mask} for name, mask in masks.items()}
        return {name: {"observation": obs[name], "action_mask": masks[name]} for name in obs}, infos

    def pay(self, name, action):
        assert action != self.signs[name], "an illegal action"
        return float(action == (1 if self.signs[name] == 2 else 2))


class Unfit(Signs):
    """Games that MADDPG cannot play."""

    def __init__(self, flaw):
        super().__init__(lives=(3, 3))
        self.flaw = flaw

    def observe(self):
        obs, infos = super().observe()
        waiting = f"player_{self.time % 2}"
        if self.flaw == "unseen":
            del obs[waiting]
        masks = {"waits": [0, 0, 0], "short": [1]}
        if self.flaw in masks:
            infos[waiting]["action_mask"] = masks[self.flaw]
        return obs, infos

    def reset(self, seed=None, options=None):
        first = super().reset(seed)
        self.agents = self.agents[:1] if self.flaw == "late" else self.agents
        return first

    def step(self, actions):
        outcome = super().step(actions)
        self.agents = self.possible_agents[:]
        return outcome


def by_turns():
    return turn_based_aec_to_parallel_wrapper(rps_v2.env())
