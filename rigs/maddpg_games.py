"""Small PettingZoo games with known best returns, which are strict about the rules."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from pettingzoo import ParallelEnv


class Game(ParallelEnv):
    """A game gives `start`, `look` and `pay`. `lives` has each agent's number of steps."""

    sees: Space
    does: Space
    look: Any
    pay: Any

    def __init__(self, lives: tuple = (2, 2), cut: bool = False) -> None:
        self.possible_agents = [f"player_{i}" for i in range(len(lives))]
        self.lives, self.cut = list(lives), cut

    def observation_space(self, agent: str) -> Space:
        return self.sees

    def action_space(self, agent: str) -> Space:
        return self.does

    def start(self) -> None:
        pass

    def view(self) -> tuple[dict, dict]:
        obs = {name: self.look(self.possible_agents.index(name)) for name in self.agents}
        return obs, {name: {} for name in obs}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.rng, self.time, self.agents = np.random.default_rng(seed), 0, self.possible_agents[:]
        self.start()
        return self.view()

    def step(self, actions: dict) -> tuple:
        assert list(actions) == self.agents, "an action for an agent that has left"
        assert all(self.action_space(name).contains(x) for name, x in actions.items())
        self.time += 1
        seats = {name: self.possible_agents.index(name) for name in actions}
        paid = self.pay({seats[name]: x for name, x in actions.items()})
        obs, infos = self.view()
        over = {name: self.time >= self.lives[seat] for name, seat in seats.items()}
        self.agents, never = [name for name in over if not over[name]], dict.fromkeys(over, False)
        rewards = {name: paid[seat] for name, seat in seats.items()}
        return obs, rewards, *((never, over) if self.cut else (over, never)), infos


class Reach(Game):
    """Two walk to their goals for 10 steps. Best -1.35 and random -6.6, before scale and offset."""

    sees, does = Box(-9, 9, (2,)), Box(-1, 1, (1,))

    def __init__(self, scale: float = 1, offset: float = 0) -> None:
        super().__init__((10, 10), cut=True)
        self.scale, self.offset = scale, offset

    def start(self) -> None:
        self.places = self.rng.uniform(-1, 1, (2, 2))  # the walkers', then the goals'

    def look(self, seat: int) -> Any:
        return self.places[:, seat].astype("f")

    def pay(self, actions: dict[int, Any]) -> Any:
        self.places[0] += 0.2 * np.hstack([*actions.values()])
        return [self.offset - self.scale * abs(np.subtract(*self.places)).mean()] * 2


class Delay(Game):
    """The door that a cue names pays 30 steps later; action 2 pays `bait` at once. Best 1."""

    sees, does = Box(0, 1, (4,)), Discrete(3)

    def __init__(self, bait: float = 0.1) -> None:
        super().__init__((31, 31))
        self.bait = bait

    def start(self) -> None:
        self.cues, self.right = self.rng.integers(2, size=2), np.zeros(2)

    def look(self, seat: int) -> Any:
        return np.array([self.time == 0, self.time / 31, self.cues[seat], self.right[seat]], "f")

    def pay(self, actions: dict[int, Any]) -> Any:
        if self.time > 1:
            return [self.right.mean() * (self.time == 31)] * 2
        picks = np.array([*actions.values()])
        self.right = 1.0 * (picks == self.cues)
        return [self.bait * np.mean(picks == 2)] * 2


class Quiz(Game):
    """Both must name their largest number in each of 1 to 4 rounds, for unequal pay. Best 1."""

    sees, does = Box(0, 4, (4,)), Discrete(3)

    def start(self) -> None:
        self.rounds, self.numbers = self.rng.integers(1, 5), self.rng.random((2, 3))

    def look(self, seat: int) -> Any:
        return np.array([*self.numbers[seat], self.rounds - self.time], "f")

    def pay(self, actions: dict[int, Any]) -> Any:
        right = [*actions.values()] == self.numbers.argmax(axis=1).tolist()
        self.numbers, self.lives = self.rng.random((2, 3)), [self.rounds * right] * 2
        return np.array([0.99, 1.01]) * (right and self.time == self.rounds)


SIGHTS: dict[str, Any] = {  # a space, and how it shows a sign of 0, 1 or 2
    "flat": (Box(0, 1, (3,)), lambda sign: np.eye(3, dtype="f")[sign]),
    "discrete": (Discrete(3, start=5), lambda sign: 5 + sign),
    "grid": (Box(0, 255, (2, 2), np.uint8), lambda sign: 255 * np.eye(4)[sign].reshape(2, 2)),
    "dict": (
        Dict({"at": Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]), "fuel": Box(0, 1, ())}),
        lambda sign: {"fuel": 0.5, "at": (np.array([1, sign]), np.array([0, 1]))},
    ),
}
HANDS: dict[str, Any] = {  # a space, and what an action earns, up to 1
    "pick": (Discrete(3, start=-1), lambda sign, x: x + 1 == sign),
    "slide": (Box(9.5, 12.5, (1, 1), np.float64), lambda sign, x: 1 - abs(x.item() - 10 - sign)),
    "multi": (MultiDiscrete([3, 4], start=[0, 1]), lambda sign, x: [*x] == [sign, 3 - sign]),
}


class Signs(Game):
    """At each step, each earns up to 1 for naming a sign. A `mask` bars the next sign up."""

    def __init__(
        self, hands: tuple = ("pick", "slide"), sight: str = "flat", mask: str = "", **rules: Any
    ) -> None:
        super().__init__(**rules)
        self.hands, self.mask, self.signs = hands, mask, [0, 0]
        self.sees, self.show = SIGHTS[sight]
        if mask == "dict":
            self.sees = Dict({"observation": self.sees, "action_mask": MultiBinary(3)})

    def action_space(self, agent: str) -> Space:
        return HANDS[self.hands[self.possible_agents.index(agent)]][0]

    def look(self, seat: int) -> Any:
        self.signs[seat] = int(self.rng.integers(3))
        return self.show(self.signs[seat])

    def view(self) -> tuple[dict, dict]:
        obs, infos = super().view()
        for name in obs if self.mask else []:
            seat = self.possible_agents.index(name)
            mask = np.arange(3) != (self.signs[seat] + 1) % 3
            whole = {"action_mask": (mask, np.ones(4)) if self.hands[seat] == "multi" else mask}
            if self.mask == "info":
                infos[name] = whole
            else:
                obs[name] = {"observation": obs[name]} | whole
        return obs, infos

    def pay(self, actions: dict[int, Any]) -> Any:
        return {i: float(HANDS[self.hands[i]][1](self.signs[i], x)) for i, x in actions.items()}
